//! Reading what a server says of its connections, present and past.

use super::application::Stop;

/// What a link sends once, to be counted by. It needs no login, changes nothing, and no client has a use for it.
pub(super) const MARK: [&str; 2] = ["RESET", "rdmux"];

/// How many times the server has been sent [`MARK`], by its reply to `INFO commandstats`.
pub(super) fn count_marks(info: &[u8]) -> Option<usize> {
    let text = String::from_utf8_lossy(info);
    let line = text.lines().find(|it| it.starts_with("cmdstat_reset:"));
    let count = |it: &str| it.strip_prefix("rejected_calls=")?.parse().ok();
    (text.starts_with('$')).then(|| {
        line.and_then(|it| it.split(',').find_map(count))
            .unwrap_or(0)
    })
}

/// A number in the reply to `CONFIG GET`, where its length stands between it and its name.
pub(super) fn setting(reply: &[u8], name: &str) -> Option<u32> {
    String::from_utf8_lossy(reply)
        .lines()
        .skip_while(|it| *it != name)
        .nth(2)?
        .parse()
        .ok()
}

/// The connections that have one value in one field.
#[derive(Debug)]
pub(super) struct Listing(Vec<String>);

impl Listing {
    /// `call` sends a command and returns its reply. The result is `None` if the server will not say.
    pub(super) fn ask(
        field: &str,
        value: &str,
        mut call: impl FnMut(&[&str]) -> Result<Vec<u8>, Stop>,
    ) -> Result<Option<Self>, Stop> {
        let mut reply = call(&["CLIENT", "LIST", field, value])?;
        // Valkey 8 lacks most of the filters.
        if reply.starts_with(b"-ERR syntax") {
            reply = call(&["CLIENT", "LIST"])?;
        }
        Ok(reply.starts_with(b"$").then(|| {
            let text = String::from_utf8_lossy(&reply);
            let matching = text.lines().filter(|it| Connection(it).get(field) == value);
            Self(matching.map(Into::into).collect())
        }))
    }

    pub(super) fn count(&self) -> usize {
        self.0.len()
    }

    pub(super) fn connections(&self) -> impl Iterator<Item = Connection<'_>> {
        self.0.iter().map(|line| Connection(line))
    }
}

/// One line of the list.
#[derive(Clone, Copy, Debug)]
pub(super) struct Connection<'a>(&'a str);

impl<'a> Connection<'a> {
    /// A field that is missing is empty.
    pub(super) fn get(self, field: &str) -> &'a str {
        let value = |pair: &'a str| pair.strip_prefix(field)?.strip_prefix('=');
        self.0.split(' ').find_map(value).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_server_s_whole_list_is_filtered_here() {
        let call = |words: &[&str]| match words.len() {
            2 => Ok(b"$99\r\nid=1 laddr=a:1 addr=b:2\nid=2 laddr=b:2 addr=c:3\n\r\n".to_vec()),
            _ => Ok(b"-ERR syntax error\r\n".to_vec()),
        };
        let listing = Listing::ask("addr", "b:2", call).unwrap().unwrap();
        assert!(listing.connections().map(|it| it.get("id")).eq(["1"]));
        let refused = Listing::ask("addr", "b:2", |_| Ok(b"-NOPERM\r\n".to_vec()));
        assert!(refused.unwrap().is_none());
    }
}
