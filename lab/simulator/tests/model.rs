//! The model against real servers, so that it cannot drift.

use fastrand::Rng;
use rdmux_simulator::model::{
    DATABASES, Flavour, Model, PASSWORD, TAGS, USERS, encode, reply_length,
};
use rdmux_simulator::script::{self, Setting};
use rdmux_testkit::{Client, Cluster, Module, Server, redis_program, valkey_program};

/// Sends a request to both, and checks that they answer alike. An error's kind must be the same, and a
/// redirect's slot, but not its words.
#[track_caller]
fn compare(
    request: &[u8],
    model: &mut Model,
    modelled: &mut rdmux_simulator::model::Connection,
    real: &mut Client,
) {
    real.write(request);
    modelled.receive(request);
    model.step(modelled);
    modelled.time_out();
    let (mut output, text) = (
        &std::mem::take(modelled.output())[..],
        request.escape_ascii().to_string(),
    );
    while let Some(length) = reply_length(output) {
        let [ours, theirs] = [output[..length].to_vec(), real.reply()].map(|reply| {
            let reply = reply.escape_ascii().to_string();
            let words = if reply.starts_with("-MOVED") || reply.starts_with("-ASK") {
                2
            } else {
                1
            };
            match () {
                _ if reply.starts_with('-') => reply.split(' ').take(words).collect(),
                // These describe the server, or have a number that differs from run to run.
                _ if ["HELLO", "ID\\r", "WAIT"]
                    .iter()
                    .any(|it| text.contains(it)) =>
                {
                    reply[..1].into()
                }
                _ => reply,
            }
        });
        assert_eq!(ours, theirs, "{text}");
        output = &output[length..];
    }
}

fn check_one_server(flavour: Flavour, program: fn(&str) -> std::process::Command) {
    let module = Module::build();
    for demands_password in [false, true] {
        let arguments = [
            "--loadmodule",
            &module.path(),
            "--databases",
            &DATABASES.to_string(),
        ];
        let (server, mut model) = (
            Server::start(program("server"), &arguments),
            Model::new(flavour, demands_password),
        );
        let mut admin = server.client();
        for (database, key, value) in script::constants(100) {
            admin.call(&format!("SELECT {database}; SET {key} {value}"));
            model.set(database, key.as_bytes(), value.as_bytes());
        }
        for (user, forbidden) in &USERS[1..] {
            let rule: String = (forbidden.split_whitespace().flat_map(|it| [" -", it])).collect();
            assert_eq!(
                admin.call(&format!(
                    "ACL SETUSER {user} on >{PASSWORD} ~* &* +@all {rule}"
                )),
                "+OK\r\n"
            );
        }
        if demands_password {
            admin.call(&format!("CONFIG SET requirepass {PASSWORD}"));
        }
        let setting = Setting {
            flavour,
            demands_password,
            padding: 100,
            has_misspellings: false,
            has_extra_habits: true,
            rereads: false,
        };
        let mut rng = Rng::with_seed(1);
        for number in 0..250 {
            let (mut real, mut modelled) = (server.client(), model.connect(0));
            for request in script::generate(number, setting, &mut rng) {
                compare(&request.bytes, &mut model, &mut modelled, &mut real);
                if modelled.is_blocked() {
                    rdmux_testkit::eventually("it blocks too", || {
                        admin.info("blocked_clients") == 1
                    });
                    break;
                }
            }
            if modelled.is_closed() {
                assert_eq!(real.rest(), "");
            }
            drop(real);
            rdmux_testkit::eventually("it has gone", || admin.info("blocked_clients") == 0);
        }
    }
}

#[test]
fn the_model_is_right_on_redis() {
    check_one_server(Flavour::Redis, redis_program);
}

#[test]
#[ignore = "needs Valkey"]
fn the_model_is_right_on_valkey() {
    check_one_server(Flavour::Valkey, valkey_program);
}

#[test]
fn the_model_redirects_as_a_redis_cluster_does() {
    let (cluster, mut model) = (
        Cluster::redis(0, &[]),
        Model::new(Flavour::Redis, false).into_cluster(),
    );
    let mut pairs = [0, 1, 2].map(|node| (model.connect(node), cluster.nodes[node].client()));
    let (tag, port, ids) = (
        TAGS[0],
        cluster.nodes[1].port,
        [0, 1].map(|node| cluster.id(node)),
    );
    let mut rng = Rng::with_seed(1);
    let mut check = |model: &mut Model| {
        for _ in 0..300 {
            let (modelled, real) = &mut pairs[rng.usize(..3)];
            let [a, b] = [(); 2].map(|()| format!("{tag}{}", rng.u8(..4)));
            let choices = [
                format!("GET {a}"),
                format!("SET {tag}0 v"),
                format!("MGET {a} {b}"),
                format!("MGET {a} {{a}}"),
                format!("ASKING; GET {a}; GET {a}"),
                format!("ASKING; MGET {a} {b}"),
                format!("MULTI; GET {a}; GET {b}; EXEC"),
                format!("ASKING; MULTI; GET {a}; GET {b}; EXEC"),
                format!("WATCH {a}; UNWATCH"),
            ];
            for line in rng.choice(&choices).unwrap().split("; ") {
                compare(
                    &encode(&line.split(' ').collect::<Vec<_>>()),
                    model,
                    modelled,
                    real,
                );
            }
        }
    };
    let [mut source, mut target] = [0, 1].map(|node| cluster.nodes[node].client());
    for key in [0, 1, 2].map(|number| format!("{tag}{number}")) {
        source.call(&format!("SET {key} v"));
        model.set(0, key.as_bytes(), b"v");
    }
    check(&mut model);

    let slot = source.call(&format!("CLUSTER KEYSLOT {tag}"))[1..]
        .trim()
        .to_owned();
    target.call(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", ids[0]));
    source.call(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", ids[1]));
    model.move_slot(0, 1);
    for key in [0, 1, 2].map(|number| format!("{tag}{number}")) {
        check(&mut model);
        assert_eq!(
            source.call(&format!("MIGRATE 127.0.0.1 {port} {key} 0 9000")),
            "+OK\r\n"
        );
        model.migrate(0, key.as_bytes());
    }
    for node in [1, 0, 2] {
        cluster.nodes[node]
            .client()
            .call(&format!("CLUSTER SETSLOT {slot} NODE {}", ids[1]));
    }
    model.move_slot(0, 1);
    check(&mut model);
}
