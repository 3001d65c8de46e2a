//! Checks for a server that answers, but whose settings or role would make clients fail behind rdmux.

use rdmux_client::{Connection, Error, Resp3Frame};
use rdmux_diagnose::Finding;
use rdmux_engine::{cache_objection, cache_refusal};

use crate::discovery::{RoleCheck, field};
use crate::settings::{Mode, Settings};

const OUTPUT_LIMIT: &str = "client-output-buffer-limit";

pub(super) fn check(mut connection: Connection, settings: &Settings) -> Vec<Finding> {
    let mut findings = Vec::new();
    if settings.mode == Mode::Shared {
        findings.push(check_output_limit(&mut connection));
    }
    if settings.sharing.cache_size > 0 {
        findings.push(check_cache(&mut connection));
    }
    // A replica is a good seed for a cluster, and the sentinels' choice has been checked already.
    if settings.discovery.is_none() {
        findings.extend(check_role(connection));
    }
    findings
}

fn check_output_limit(connection: &mut Connection) -> Finding {
    const CHECK: &str = "output-limit";
    let reply = connection.call(["CONFIG", "GET", OUTPUT_LIMIT]).ok();
    let value = field(reply.as_ref(), OUTPUT_LIMIT).and_then(Resp3Frame::as_str);
    let words: Vec<_> = value.unwrap_or_default().split(' ').collect();
    match words.chunks_exact(4).find(|class| class[0] == "normal") {
        None => Finding::ok(
            CHECK,
            format!("not checked, since the server does not answer: CONFIG GET {OUTPUT_LIMIT}"),
        ),
        Some([_, "0", "0", _]) => Finding::ok(CHECK, "the server has none for normal clients"),
        Some(class) => {
            let message = format!(
                "the server has `{OUTPUT_LIMIT} {}`. A shared link adds up the replies of several \
                 clients, so the server may close them all at once",
                class.join(" ")
            );
            Finding::ok(CHECK, message).warn(format!(
                "On the server: CONFIG SET {OUTPUT_LIMIT} \"normal 0 0 0\", and limit each client \
                 with --max-client-buffer\nOr give each client a link of its own: --mode dedicated"
            ))
        }
    }
}

fn check_cache(connection: &mut Connection) -> Finding {
    match cache_obstacle(connection) {
        None => Finding::ok("cache", "the server supports it for this login"),
        Some(reason) => Finding::ok("cache", format!("reads are not cached, since {reason}"))
            .warn("Reads go to the server meanwhile. If that is to stay so, leave out --cache"),
    }
}

/// Tries what a cache lane asks of the server.
fn cache_obstacle(connection: &mut Connection) -> Option<String> {
    let hello = match connection.call(["HELLO"]) {
        Ok(hello) => hello,
        Err(error) => return Some(cache_refusal("HELLO", &error.to_string())),
    };
    let text = |name| field(Some(&hello), name).and_then(Resp3Frame::as_str);
    let (server, version) = (
        text("server").unwrap_or_default(),
        text("version").unwrap_or_default(),
    );
    cache_objection(server, version, text("dragonfly_version").is_some()).or_else(|| {
        [
            "PTTL key",
            "EXISTS key",
            "CLIENT TRACKING ON",
            "CLIENT TRACKING OFF",
        ]
        .into_iter()
        .find_map(|request| {
            let Err(Error::Server(error)) =
                connection.call(&request.split(' ').collect::<Vec<_>>()[..])
            else {
                return None;
            };
            // The key may be on another node, or be one that this user may not read.
            let is_of_key = request.ends_with("key") && !error.ends_with("command");
            (!is_of_key).then(|| cache_refusal(request.trim_end_matches(" key"), &error))
        })
    })
}

fn check_role(connection: Connection) -> Option<Finding> {
    let address = connection.config().address.clone();
    Some(match RoleCheck::new(connection).is_primary().ok()? {
        true => Finding::ok("role", format!("{address} is a primary")),
        false => Finding::ok(
            "role",
            format!("{address} is a replica, so writes get READONLY"),
        )
        .warn(
            "Unless clients only read, give the primary as --upstream, or follow it with \
             --sentinel or --cluster",
        ),
    })
}
