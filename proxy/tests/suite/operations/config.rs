//! `--config`, and the environment.

use std::fs;

use super::*;

const EXAMPLE: &str = include_str!("../../../../docs/rdmux.toml");

/// What `--check` says of a file.
fn check(file: impl AsRef<[u8]>, variables: &[(&str, &str)], flags: &[&str]) -> (bool, String) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("rdmux.toml");
    fs::write(&path, file).unwrap();
    fs::write(folder.path().join("login"), "secret\n").unwrap();
    let mut command = rdmux(&["proxy", "--check", "--config"]);
    outcome(
        command
            .arg(path)
            .args(flags)
            .envs(variables.iter().copied()),
    )
}

#[test]
fn a_flag_beats_a_variable_which_beats_the_file() {
    let file = "upstream = ['rdma://a', 'b']\nthreads = 2\nmode = 'dedicated'\n";
    let variables = [
        ("RDMUX_THREADS", "3"),
        ("RDMUX_UPSTREAM", "c, d"),
        ("RDMUX_MODE", ""),
    ];
    for (variables, flags, expected) in [
        (
            &[][..],
            &[][..],
            "rdma://a:6379, or else tcp://b:6379, with mode=dedicated threads=2",
        ),
        (
            &variables,
            &[],
            "tcp://c:6379, or else tcp://d:6379, with mode=dedicated threads=3",
        ),
        (
            &variables,
            &["--upstream", "e", "--threads=1"],
            "to tcp://e:6379, with mode=dedicated threads=1",
        ),
    ] {
        let (is_ok, output) = check(file, variables, flags);
        assert!(is_ok && output.contains(expected), "{output}");
    }
    let (is_ok, output) = check(file, &[("RDMUX_RING_SIZE", "big")], &[]);
    assert!(!is_ok && output.contains("RDMUX_RING_SIZE"), "{output}");
}

#[test]
fn a_file_means_the_same_however_it_was_saved_or_spelled() {
    let spellings = [
        "ring-size = '1mb'",
        "ring_size = \"1MiB\"",
        "ring-size=1048576",
        "ring-size = 1mb # note",
    ];
    for line in spellings {
        let text = format!("\u{feff}upstream = 'db'\r\ncontrol-login = 'login'\r\n{line}");
        let wide: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.as_bytes(), &wide] {
            let (is_ok, output) = check(bytes, &[], &[]);
            assert!(
                is_ok && output.contains("ring-size=1024KiB"),
                "{line}: {output}"
            );
        }
    }
}

#[test]
fn the_buffer_limit_is_shown_in_its_largest_exact_unit_and_reads_back() {
    for (given, shown) in [
        ("2097152kb", "2GiB"),
        ("1536mb", "1536MiB"),
        ("65536", "64KiB"),
        ("1m", "1000000"),
    ] {
        let check_size = |size| {
            check(
                format!("upstream = 'db'\nmax-total-buffer={size}"),
                &[],
                &[],
            )
        };
        let (is_ok, output) = check_size(given);
        let expected = format!("max-total-buffer={shown}\n");
        assert!(is_ok && output.ends_with(&expected), "{output}");
        assert_eq!(check_size(shown), (true, output));
    }
}

#[test]
fn a_mistake_gets_its_line_and_a_suggestion() {
    for (line, advice) in [
        ("treads = 2", "Did you mean threads?"),
        ("mode = 'shard'", "a similar value exists: 'shared'"),
        ("ring-size = '1gb'", "4KiB to 64MiB"),
        ("threads = [1, 2]", "one value"),
        ("take-over = 'perhaps'", "take-over"),
        ("[proxy]", "no sections"),
        ("upstream = 'other'", "once"),
        ("tls-ca-cert-file = 'ca.pem'", "Use upstream-ca"),
        ("password = 'hunter2'", "control-login"),
        (
            "side-upstream = 'redis://:hunter2@db'",
            "no user or password",
        ),
        (
            "side-upstream = redis://:hunter2@db",
            "as in: upstream = \"",
        ),
    ] {
        let (is_ok, output) = check(format!("upstream = 'db'\r\n\r\n{line}\r\n"), &[], &[]);
        assert!(
            !is_ok && output.contains("rdmux.toml, line 3: "),
            "{line}: {output}"
        );
        assert!(
            output.contains(advice) && !output.contains("hunter2"),
            "{output}"
        );
    }
}

#[test]
fn the_example_is_valid_and_has_every_setting() {
    assert!(check(EXAMPLE, &[], &[]).0);
    let help = outcome(&mut rdmux(&["proxy", "--help"])).1;
    let flags = help
        .lines()
        .filter_map(|line| line.strip_prefix("      --")?.split(' ').next());
    let flags: Vec<_> = flags
        .filter(|flag| !["config", "check"].contains(flag))
        .collect();
    assert!(flags.len() > 30);
    for flag in flags {
        let line = EXAMPLE.lines().find(|line| {
            line.trim_start_matches('#')
                .starts_with(&format!("{flag} = "))
        });
        let line = line.expect(flag).trim_start_matches('#');
        let upstream = if flag == "upstream" {
            ""
        } else {
            "upstream = 'rdma://db'"
        };
        let (_, output) = check(format!("{upstream}\n{line}"), &[], &[]);
        // Some need a file or a processor that this host lacks, which is no fault of the line's.
        assert!(!output.contains(", line "), "{output}");
    }
}

#[test]
fn a_socket_url_may_have_options_and_its_password_is_never_shown() {
    let folder = tempfile::tempdir().unwrap();
    let path = format!("{}/redis.sock", folder.path().display());
    let _server =
        rdmux_testkit::Server::redis(&["--unixsocket", &path, "--requirepass", "sword,fish"]);
    let url = format!("unix://{path}?db=0&password=sword,fish");
    let proxy = crate::rig::proxy(&url, &METRICS);
    assert_eq!(
        proxy.client().call("AUTH sword,fish; PING"),
        "+OK\r\n+PONG\r\n"
    );
    let mut shown = format!("{}{}", status(&proxy), proxy.process.output());
    for (flag, is_valid) in [
        ("--upstream", true),
        ("--side-upstream", false),
        ("--listen", false),
    ] {
        let mut check = rdmux(&["proxy", "--check", flag, &url]);
        check.args((!is_valid).then_some("--upstream=:1"));
        let (has_passed, output) = outcome(&mut check);
        assert_eq!(has_passed, is_valid, "{output}");
        shown += &output;
    }
    assert!(!shown.contains("sword"), "{shown}");
}
