//! The switch-over of docs/recipes.md, under load.

use rdmux_testkit::{Process, eventually};

use super::installed;
use crate::operations::pause::{Pair, admin, upstream};
use crate::operations::reload::Configured;

/// Each program writes until it reads a line, and fails at the first error or lost connection. It then checks that
/// every write of its own is there, once and in order.
#[test]
#[ignore = "needs lab/clients"]
fn a_fleet_moves_to_a_promoted_replica_with_no_error_and_no_lost_write() {
    for mode in ["cache = '1MiB'", "mode = 'dedicated'"] {
        let pair = Pair::start();
        let proxies = [(); 2].map(|()| Configured::new(&upstream(&pair.old, mode)));
        let mut loads = Vec::new();
        for (at, it) in proxies.iter().enumerate() {
            for (program, script, library) in [
                ("venv/bin/python", "switch_over.py", "redis-py"),
                ("node", "switch_over.js", "ioredis"),
                ("node", "switch_over.js", "bullmq"),
            ] {
                let (mut command, name) =
                    (installed(program, Some(script)), format!("{library}-{at}"));
                command.args([it.proxy.host_and_port()[3], library, &name]);
                loads.push((Process::spawn(&mut command), name));
            }
        }
        let await_writes = |server, loads: &mut [(Process, String)]| {
            for (load, name) in loads {
                let count = || {
                    admin(server).call(&format!("INCRBY {name}:rounds 0"))[1..]
                        .trim()
                        .parse::<u64>()
                        .unwrap()
                };
                let goal = count() + 50;
                eventually("it writes", || count() >= goal || load.has_exited());
            }
        };
        await_writes(&pair.old, &mut loads);
        pair.switch_over(&proxies.each_ref(), mode);
        await_writes(&pair.new, &mut loads);
        for (mut load, _) in loads {
            assert!(!load.has_exited(), "{}", load.output());
            load.feed(b"stop\n");
            assert!(
                load.wait().success() && load.output().ends_with("done\n"),
                "{}",
                load.output()
            );
        }
    }
}
