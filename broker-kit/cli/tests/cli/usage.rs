//! Help, completions, and errors that any subcommand can meet.

use crate::support::*;

#[test]
fn the_password_never_shows() {
    let url = node().url_for("guest", "hunter2", "%2f");
    let malformed = node().url_for("guest", "hunter2@/#", "%2f");
    for (line, said) in [
        ("--help".into(), "AMQP_URL"),
        ("dlq peek --help".into(), "AMQP_URL"),
        ("status orders".into(), "hint: check the user and password"),
        (format!("status orders --url {malformed}"), "percent-encode"),
        (format!("status orders {url}"), "unexpected argument"),
        (format!("{url} status orders"), "unrecognized subcommand"),
        (format!("status {url} --url {}", node().url()), "there is no queue"),
    ] {
        let ended = Running::start(kit(&line).env("AMQP_URL", &url)).wait();
        let printed = ended.out + &ended.err;
        assert!(printed.contains(said) && !printed.contains("hunter2"), "{line}:\n{printed}");
    }
}

#[test]
fn the_environment_is_read_as_a_service_reads_it() {
    let password = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&password, "guest\r\n").unwrap();
    let url = node().url_for("guest", "wrong", "%2f");
    let status = |line: &str| {
        let mut command = kit(line);
        command.env("AMQP_URL", format!("{url},{url}")).env("AMQP_PASSWORD_FILE", password.path());
        Running::start(&mut command).wait()
    };
    status("status missing").fails("there is no queue");
    status(&format!("status missing --url {url}")).fails("login refused");
}

#[test]
fn bad_settings_are_named() {
    run("status orders --retry 5s,soon").fails("--retry");
    run("status orders --retry 5M").fails("months");
    run("work orders --bind events -- true").fails("EXCHANGE:KEY");
    run("publish -k any -H region").fails("NAME=VALUE");
    run("perf --size 3").fails("invalid size");
}

#[test]
fn completions_know_the_subcommands() {
    for shell in ["bash", "zsh", "fish"] {
        assert!(run(&format!("completions {shell}")).ok().out.contains("keep-attempts"));
    }
}
