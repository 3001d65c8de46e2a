//! Which server is the primary, from what the sentinels and the servers say. It has no I/O and no clock.

use std::cmp::Reverse;
use std::collections::HashMap;

use rdmux_transport::Address;

/// One sentinel's answer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Vote {
    pub(crate) server: Address,
    /// Each failover raises it, and `SENTINEL MONITOR` starts it again at zero.
    pub(crate) epoch: u64,
    /// The server has told this sentinel that it is a replica.
    pub(crate) is_seen_as_replica: bool,
}

/// What a server says that it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Primary,
    /// Anything else, a sentinel included.
    Replica,
    /// The server answers, but will not tell rdmux's login its role. The sentinels are then believed.
    Withheld,
    /// It has never answered.
    Unreachable,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Verdict<'a> {
    /// An answer is awaited, so traffic stays as it is.
    Pending,
    Primary(&'a Address),
    /// No server may be used.
    Vacant,
}

#[derive(Debug)]
pub(crate) struct Ballot {
    voters: Vec<Voter>,
    /// The servers that are being asked for their roles. `None` until the first outcome.
    roles: HashMap<Address, Option<Role>>,
    /// The server that the sentinels have chosen, and the highest epoch that was given for it.
    choice: Option<(Address, u64)>,
}

#[derive(Clone, Debug, Default)]
struct Voter {
    has_been_asked: bool,
    /// `None` while it does not answer.
    vote: Option<Vote>,
    /// This sentinel has named the present choice before. If it names another server, it has changed its mind, and is
    /// not merely out of date.
    has_agreed: bool,
}

impl Ballot {
    pub(crate) fn new(sentinels: usize) -> Self {
        Self {
            voters: vec![Voter::default(); sentinels],
            roles: HashMap::new(),
            choice: None,
        }
    }

    /// Takes other sentinels. The choice stands until they have all been asked, and then by the usual rules.
    pub(crate) fn replace_voters(&mut self, sentinels: usize) {
        self.voters = vec![Voter::default(); sentinels];
    }

    /// `None` means that the sentinel does not answer. Returns a server that must now be asked for
    /// its role, until [`release`](Self::release) says otherwise.
    pub(crate) fn handle_vote(&mut self, index: usize, vote: Option<Vote>) -> Option<Address> {
        let named = vote.as_ref().map(|vote| vote.server.clone());
        let new = named.filter(|server| !self.roles.contains_key(server));
        self.roles.extend(new.clone().map(|server| (server, None)));
        (self.voters[index].vote, self.voters[index].has_been_asked) = (vote, true);
        self.choose();
        new
    }

    /// A server that stops answering keeps its last role: replacing it is the sentinels' job.
    pub(crate) fn handle_role(&mut self, server: &Address, role: Role) {
        if let Some(known) = self.roles.get_mut(server)
            && (known.is_none() || role != Role::Unreachable)
        {
            *known = Some(role);
            self.choose();
        }
    }

    /// Forgets a server that is neither named nor chosen. Returns whether it did.
    pub(crate) fn release(&mut self, server: &Address) -> bool {
        let is_needed = self.is_chosen(server) || self.votes().any(|vote| vote.server == *server);
        if !is_needed {
            self.roles.remove(server);
        }
        !is_needed
    }

    pub(crate) fn verdict(&self) -> Verdict<'_> {
        match &self.choice {
            None if !self.have_all_been_asked() => Verdict::Pending,
            None => Verdict::Vacant,
            Some((server, _)) => match self.role(server) {
                None => Verdict::Pending,
                Some(Role::Primary | Role::Withheld) => Verdict::Primary(server),
                Some(Role::Replica | Role::Unreachable) => Verdict::Vacant,
            },
        }
    }

    pub(crate) fn vote(&self, index: usize) -> Option<&Vote> {
        self.voters[index].vote.as_ref()
    }

    /// What the server says, or if it will not say, what it has told a sentinel.
    pub(crate) fn role(&self, server: &Address) -> Option<Role> {
        let saw_replica = |vote: &Vote| vote.server == *server && vote.is_seen_as_replica;
        match (*self.roles.get(server)?)? {
            Role::Withheld if self.votes().any(saw_replica) => Some(Role::Replica),
            role => Some(role),
        }
    }

    /// The best vote has the latest epoch, and then the most sentinels. Yet a sentinel that is cut off
    /// keeps naming an old primary, which may still think that it is one. So the choice changes only
    /// for a later epoch, for a majority, or for a sentinel that has changed its mind.
    fn choose(&mut self) {
        if !self.have_all_been_asked() {
            return;
        }
        let is_replica = |server: &Address| self.role(server) == Some(Role::Replica);
        let candidates = self.votes().filter(|vote| !is_replica(&vote.server));
        let best = candidates.min_by_key(|vote| {
            let support = self.supporters(&vote.server).count();
            Reverse((vote.epoch, support, self.is_chosen(&vote.server)))
        });
        let standing = (self.choice.as_ref()).filter(|(server, _)| !is_replica(server));
        let winner = best.filter(|best| match standing {
            None => true,
            Some((_, epoch)) if best.epoch > *epoch => true,
            Some((server, _)) if best.server == *server => false,
            Some(_) => {
                2 * self.supporters(&best.server).count() > self.voters.len()
                    || self.supporters(&best.server).any(|voter| voter.has_agreed)
            }
        });
        let is_change = winner.is_some_and(|vote| !self.is_chosen(&vote.server));
        let winner = winner.map(|vote| (vote.server.clone(), vote.epoch));
        self.choice = winner.or(self.choice.take());
        if let Some((server, _)) = &self.choice {
            for voter in &mut self.voters {
                voter.has_agreed = voter.names(server) || voter.has_agreed && !is_change;
            }
        }
    }

    fn have_all_been_asked(&self) -> bool {
        self.voters.iter().all(|voter| voter.has_been_asked)
    }

    fn is_chosen(&self, server: &Address) -> bool {
        (self.choice.as_ref()).is_some_and(|(chosen, _)| chosen == server)
    }

    fn votes(&self) -> impl Iterator<Item = &Vote> {
        self.voters.iter().filter_map(|voter| voter.vote.as_ref())
    }

    fn supporters(&self, server: &Address) -> impl Iterator<Item = &Voter> {
        self.voters.iter().filter(move |voter| voter.names(server))
    }
}

impl Voter {
    fn names(&self, server: &Address) -> bool {
        (self.vote.as_ref()).is_some_and(|vote| vote.server == *server)
    }
}

impl Role {
    /// As `rdmux status` gives it.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Primary => "primary",
            Self::Replica => "replica",
            Self::Withheld => "unknown",
            Self::Unreachable => "unreachable",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays events, and returns the verdict after each: a server, `.` if pending or `-` if vacant.
    ///
    /// In `0a5` sentinel 0 names server `a` with epoch 5, in `0a5!` it has seen `a` as a replica, and
    /// in `0-` it is down. `aP`, `aR`, `aW` and `aU` are the roles of `a`, by their initials.
    fn play(sentinels: usize, events: &str) -> String {
        let mut ballot = Ballot::new(sentinels);
        let address = |name: u8| char::from(name).to_string().parse::<Address>().unwrap();
        let step = |event: &str| {
            match *event.as_bytes() {
                [index, b'-'] => drop(ballot.handle_vote(usize::from(index - b'0'), None)),
                [server, b'P'] => ballot.handle_role(&address(server), Role::Primary),
                [server, b'R'] => ballot.handle_role(&address(server), Role::Replica),
                [server, b'W'] => ballot.handle_role(&address(server), Role::Withheld),
                [server, b'U'] => ballot.handle_role(&address(server), Role::Unreachable),
                [index, server, epoch, ..] => {
                    let vote = Vote {
                        server: address(server),
                        epoch: u64::from(epoch - b'0'),
                        is_seen_as_replica: event.ends_with('!'),
                    };
                    ballot.handle_vote(usize::from(index - b'0'), Some(vote));
                }
                _ => panic!("{event}"),
            }
            match ballot.verdict() {
                Verdict::Pending => ".".into(),
                Verdict::Vacant => "-".into(),
                Verdict::Primary(server) => server.host_port().unwrap().host.to_string(),
            }
        };
        events.split(' ').map(step).collect()
    }

    #[test]
    fn a_stale_sentinel_is_outvoted_even_when_it_is_alone() {
        assert_eq!(play(2, "0a0 aP 1b5 bP 1- 0a0"), "...bbb");
    }

    #[test]
    fn the_first_sentinel_to_know_of_a_failover_is_believed() {
        assert_eq!(play(3, "0a0 1a0 2a0 aP 0b1 bP 1a0 2a0"), "...a.bbb");
    }

    #[test]
    fn repointed_sentinels_are_followed_whatever_their_epoch() {
        assert_eq!(play(3, "0a5 1a5 2- aP 0b0 bP 1b0"), "...aaab");
        // The only one that is left
        assert_eq!(play(3, "0a5 1- 2- aP 0- 0b0 bP"), "...aa.b");
        // A majority that never named the old one
        assert_eq!(play(3, "0a5 1- 2- aP 0- 1b0 bP 2b0"), "...aaaab");
    }

    #[test]
    fn a_tie_changes_nothing() {
        assert_eq!(play(2, "0a0 1a0 aP 0b0 bP 1a0 0b0"), "..aaaaa");
    }

    #[test]
    fn a_replica_is_never_used() {
        assert_eq!(play(2, "0a5 1b0 bP aR"), "...b");
        assert_eq!(play(1, "0a0 aP aR aU aP"), ".a--a");
        assert_eq!(play(1, "0a0 aW 0a0! 0a0"), ".a-a");
        // Its own word is newer than a sentinel's.
        assert_eq!(play(1, "0a0! aP"), ".a");
    }

    #[test]
    fn the_old_primary_is_left_even_if_the_new_one_cannot_be_reached() {
        assert_eq!(play(1, "0a0 aP aU 0b1 bU bP"), ".aa.-b");
    }
}
