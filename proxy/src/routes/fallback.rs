//! Which of several routes to one server to use. It has no I/O and no clock.

use std::time::{Duration, Instant};

#[derive(Debug)]
pub(super) struct Fallback {
    routes: Vec<Route>,
    active: usize,
    /// How long an earlier route must stay well before it is gone back to.
    return_after: Duration,
    /// How long a route may be silent while another to its server keeps answering.
    max_silence: Duration,
}

#[derive(Debug, Default)]
pub(super) struct Route {
    /// Whether it has been tried.
    pub(super) is_known: bool,
    /// `None` while it is down.
    pub(super) streak: Option<Streak>,
    /// Whether it reaches the same server as an earlier route, once both have been up together.
    pub(super) is_same: Option<bool>,
    /// When the route was last up, the server would not give its `run_id`.
    withholds_run_id: bool,
}

/// An unbroken run of answers from one server process.
#[derive(Debug)]
pub(super) struct Streak {
    first: Instant,
    pub(super) last: Instant,
    run_id: Option<String>,
    /// It takes commands, and is not loading or stuck in a script.
    pub(super) is_serving: bool,
}

/// What a probe learned from a route that is up.
#[derive(Debug)]
pub(crate) struct Answer {
    /// `None` if the server would not say.
    pub(crate) run_id: Option<String>,
    pub(crate) is_serving: bool,
}

impl Fallback {
    pub(super) fn new(routes: usize, return_after: Duration, max_silence: Duration) -> Self {
        Self {
            routes: (0..routes).map(|_| Route::default()).collect(),
            active: 0,
            return_after,
            max_silence,
        }
    }

    pub(super) fn set_times(&mut self, return_after: Duration, max_silence: Duration) {
        (self.return_after, self.max_silence) = (return_after, max_silence);
    }

    /// Starts afresh with other routes, of which `active` has just been seen to answer.
    pub(super) fn replace_routes(&mut self, routes: usize, active: usize, now: Instant) {
        *self = Self {
            active,
            ..Self::new(routes, self.return_after, self.max_silence)
        };
        self.routes[active].streak = Some(Streak {
            first: now,
            last: now,
            run_id: None,
            is_serving: true,
        });
    }

    pub(super) fn active(&self) -> usize {
        self.active
    }

    pub(super) fn routes(&self) -> &[Route] {
        &self.routes
    }

    /// `None` means that the route is down.
    pub(super) fn handle_probe(&mut self, index: usize, answer: Option<Answer>, now: Instant) {
        let route = &mut self.routes[index];
        route.is_known = true;
        route.streak = answer.map(|answer| {
            let goes_on = |old: &Streak| {
                (answer.run_id.is_none() || answer.run_id == old.run_id)
                    && now <= old.last + self.max_silence
            };
            let (first, run_id) = match route.streak.take().filter(goes_on) {
                Some(old) => (old.first, old.run_id),
                None => (now, answer.run_id),
            };
            Streak {
                first,
                last: now,
                run_id,
                is_serving: answer.is_serving,
            }
        });
        if let Some(streak) = &route.streak {
            route.withholds_run_id = streak.run_id.is_none();
        }
        self.drop_silent(index);
        self.compare();
        self.choose();
    }

    /// A route that says nothing while its server keeps answering on another has hung on the way.
    fn drop_silent(&mut self, witness: usize) {
        let Some(Streak {
            first,
            last,
            run_id: Some(id),
            ..
        }) = &self.routes[witness].streak
        else {
            return;
        };
        let (first, last, id) = (*first, *last, id.clone());
        for route in &mut self.routes {
            let is_hung = |streak: &mut Streak| {
                streak.run_id.as_ref() == Some(&id)
                    && last > streak.last.max(first) + self.max_silence
            };
            route.streak.take_if(is_hung);
        }
    }

    /// Whether nothing can have been lost between two routes: both are up, to one server process.
    pub(super) fn is_seamless(&self, from: usize, to: usize) -> bool {
        let id = |index: usize| self.routes[index].streak.as_ref()?.run_id.as_ref();
        id(from).is_some() && id(from) == id(to)
    }

    /// Two different ids prove two servers only if they were alive together. Otherwise the one
    /// server may have restarted.
    fn compare(&mut self) {
        for later in 1..self.routes.len() {
            let verdict = (0..later)
                .filter(|&n| self.is_usable(n))
                .find_map(|earlier| {
                    let a = self.routes[earlier].streak.as_ref()?;
                    let b = self.routes[later].streak.as_ref()?;
                    let is_same = a.run_id.as_ref()? == b.run_id.as_ref()?;
                    (is_same || a.last > b.first && b.last > a.first).then_some(is_same)
                });
            self.routes[later].is_same = verdict.or(self.routes[later].is_same);
        }
    }

    fn choose(&mut self) {
        let mut usable = (0..self.routes.len()).filter(|&index| self.is_usable(index));
        let has_stayed_well = |index: &usize| {
            let streak = self.routes[*index].streak.as_ref();
            streak.is_some_and(|streak| streak.last >= streak.first + self.return_after)
        };
        let choice = match &self.routes[self.active] {
            route if !route.is_known => None,
            _ if self.is_usable(self.active) => {
                usable.find(|index| *index == self.active || has_stayed_well(index))
            }
            route => usable
                .next()
                .or((route.is_same == Some(false)).then_some(0)),
        };
        self.active = choice.unwrap_or(self.active);
    }

    /// The first route defines which server is meant. Any other is usable only if it gives a `run_id`, and is not known
    /// to reach another server.
    fn is_usable(&self, index: usize) -> bool {
        let route = &self.routes[index];
        route.streak.as_ref().is_some_and(|streak| {
            index == 0
                || streak.run_id.is_some()
                    && route.is_same.unwrap_or(!self.routes[0].withholds_run_id)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays probes a second apart, such as `0a` (route 0 reaches server `a`), `1?` (the server will
    /// not say which it is) and `0-` (down). Returns the active route after each.
    fn play(probes: &str) -> String {
        let (mut fallback, start) = (
            Fallback::new(3, Duration::from_secs(3), Duration::from_secs(4)),
            Instant::now(),
        );
        let step = |(probe, second): (&str, u64)| {
            let (index, id) = probe.split_at(1);
            let answer = (id != "-").then(|| Answer {
                run_id: (id != "?").then(|| id.into()),
                is_serving: true,
            });
            let now = start + Duration::from_secs(second);
            fallback.handle_probe(index.parse().unwrap(), answer, now);
            fallback.active().to_string()
        };
        probes.split(' ').zip(0..).map(step).collect()
    }

    #[test]
    fn it_falls_back_in_order_and_returns_after_an_unbroken_streak() {
        assert_eq!(play("2a 1a 0a 0- 1- 0a 0a 0- 0a 0a 0a 0a"), "000122222220");
    }

    #[test]
    fn it_stays_put_while_nothing_is_up_and_takes_the_first_to_recover() {
        assert_eq!(play("0a 1a 1- 0- 1a 1- 0a"), "0000110");
    }

    #[test]
    fn another_server_or_a_nameless_one_is_never_used() {
        assert_eq!(play("0a 1b 0a 0- 1b"), "00000");
        assert_eq!(play("0? 1? 0- 1?"), "0000");
        assert_eq!(play("0? 1b 0- 1b"), "0000");
        // It is left at once when the truth comes out.
        assert_eq!(play("0- 1b 0a 1b"), "0110");
    }

    #[test]
    fn silence_counts_only_while_the_server_answers_elsewhere() {
        assert_eq!(play("0a 1a 1a 1a 1a 1a 1a"), "0000001");
        assert_eq!(play("0a 1a 2- 2- 2- 2- 2- 1a 0a"), "000000000");
    }

    #[test]
    fn a_restart_is_not_taken_for_another_server() {
        assert_eq!(play("0a 1a 1b 1b 0- 1b"), "000011");
    }
}
