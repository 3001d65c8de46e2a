//! Giving a server that has taken over the scripts that clients had loaded on the last. Replicas do not get them.

use std::collections::{HashMap, HashSet};

use rdmux_client::{Command, Config, Error, Frame, Pipeline};
use rdmux_engine::SentScript;
use rdmux_protocol::session::Login;

use crate::discovery::open_for_queries;
use crate::routes::Routes;
use crate::settings::Discovery;

/// How many of one user's passwords are tried, while clients wait.
const MAX_PASSWORDS: usize = 4;

/// Returns what has gone wrong. A cluster needs nothing, since each node is given a script when it needs that.
pub(super) fn load(routes: &Routes) -> Vec<String> {
    let (settings, destination) = (routes.settings(), routes.current());
    if matches!(settings.discovery, Some(Discovery::Cluster)) {
        return Vec::new();
    }
    let mut by_user = HashMap::<_, Vec<_>>::new();
    for script in settings.sharing.commons.sent_scripts() {
        let user = script.login.as_ref().and_then(Login::user).map(text);
        by_user.entry(user).or_default().push(script);
    }
    let mut warnings = Vec::new();
    for (user, scripts) in by_user {
        let mut config = settings.control_config(destination.address());
        config.user.clone_from(&user);
        let user = user.unwrap_or("default".into());
        if let Err(error) = load_with_any_password(config, &scripts) {
            warnings.push(format!(
                "cannot load the scripts of user {user:?} on {}: {error}. Its clients may get NOSCRIPT",
                destination.address()
            ));
            // Every other user would wait as long.
            if matches!(error, Error::Connect(_) | Error::Timeout(_)) {
                break;
            }
        }
    }
    warnings
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// Tries the passwords that one user's scripts have come with, and first the one that was accepted last.
fn load_with_any_password(mut config: Config, scripts: &[SentScript]) -> Result<(), Error> {
    let latest = scripts.iter().filter_map(|it| it.latest_login.as_ref());
    let logins = (latest.map(Some)).chain(scripts.iter().map(|it| it.login.as_ref()));
    let (mut tried, mut result) = (HashSet::new(), Ok(()));
    for login in logins.filter(|&it| tried.insert(it)).take(MAX_PASSWORDS) {
        config.password = login.map(Login::password).map(text);
        result = load_as(config.clone(), scripts);
        if !matches!(result, Err(Error::Setup(_) | Error::Server(_))) {
            break;
        }
    }
    result
}

fn load_as(config: Config, scripts: &[SentScript]) -> Result<(), Error> {
    let mut connection = open_for_queries(config)?;
    let exists = (scripts.iter()).fold(Command::from(["SCRIPT", "EXISTS"]), |it, script| {
        it.arg(script.digest)
    });
    // Redis never evicts a script that has come by `SCRIPT LOAD`, so those that it has are left as they are.
    let known = match connection.call(exists) {
        Ok(Frame::Array { data, .. }) => data,
        Ok(_) | Err(Error::Server(_)) => Vec::new(),
        Err(error) => return Err(error),
    };
    let is_known = |at| matches!(known.get(at), Some(Frame::Number { data: 1, .. }));
    let missing = scripts.iter().enumerate().filter(|&(at, _)| !is_known(at));
    let loads: Pipeline = missing
        .map(|(_, it)| [&b"SCRIPT"[..], b"LOAD", &it.text])
        .collect();
    // A script that does not compile failed on the last server too.
    connection
        .pipeline(&loads)?
        .into_iter()
        .try_for_each(|reply| match reply {
            Frame::SimpleError { data, .. } if !data.contains("compiling") => {
                Err(Error::Server(data.to_string()))
            }
            _ => Ok(()),
        })
}
