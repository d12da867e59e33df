//! Running Erlang on a node. `erl_call` does it in milliseconds, where `rabbitmqctl` boots a VM.

use std::io::Write;
use std::process::Command;

use anyhow::{Context, Result, bail};

use super::{Control, RabbitMq};
use crate::launcher::install::output;
use crate::launcher::must;

/// Sets a result apart from whatever else the tool prints.
const FENCE: &str = "=broker-kit=";

impl RabbitMq {
    /// Runs `rabbitmqctl` and returns what it printed. That costs about a second of CPU: prefer
    /// [`Self::eval`] and the methods built on it.
    #[track_caller]
    pub fn ctl(&self, arguments: &[&str]) -> String {
        must(output(self.ctl_command().args(arguments)))
    }

    /// Evaluates Erlang expressions (without the final full stop) and returns the last value as
    /// Erlang prints it, on one line. Takes milliseconds on a private node.
    #[track_caller]
    pub fn eval(&self, expressions: &str) -> String {
        must(self.eval_text(&format!(r#"io_lib:format("~0tp", [begin {expressions} end])"#)))
    }

    /// Evaluates expressions that yield a list of rows, each a list of binaries, atoms and integers.
    #[track_caller]
    pub(super) fn eval_rows(&self, expressions: &str) -> Vec<Vec<String>> {
        // Hexadecimal, so that a name can hold any character.
        let text = must(self.eval_text(&format!(
            r#"[[[[binary:encode_hex(rabbit_data_coercion:to_binary(Cell_)), $,] || Cell_ <- Row_], $;]
                || Row_ <- begin {expressions} end]"#
        )));
        let cells = |row: &str| row.split_terminator(',').map(decode_hex).collect();
        text.split_terminator(';').map(cells).collect()
    }

    /// Evaluates an expression that yields characters.
    fn eval_text(&self, expression: &str) -> Result<String> {
        let program = format!(
            r#"try {expression} of
                   Text_ -> io:format("{FENCE}ok{FENCE}~ts{FENCE}", [Text_])
               catch Class_:Reason_ -> io:format("{FENCE}~p{FENCE}~0tp{FENCE}", [Class_, Reason_])
               end."#
        );
        let printed =
            self.run(&program).with_context(|| format!("cannot evaluate {expression}"))?;
        match printed.split(FENCE).collect::<Vec<_>>()[..] {
            [_, "ok", text, _] => Ok(text.to_owned()),
            [_, class, reason, _] => bail!("{class} {reason} in {expression}"),
            _ => bail!("cannot evaluate {expression}: {printed}"),
        }
    }

    fn run(&self, program: &str) -> Result<String> {
        let Control::Private { erlang, distribution } = &self.control else {
            // An image need not have `erl_call`.
            return output(self.ctl_command().args(["eval", program]));
        };
        let mut command = erlang.command("lib/erlang/bin/erl_call");
        command
            .args(["-address", &distribution.address().to_string(), "-c", &erlang.cookie])
            .args(["-h", &crate::unique("call"), "-timeout", "60", "-fetch_stdout", "-e"]);
        let (reader, mut writer) = std::io::pipe()?;
        std::thread::scope(|scope| {
            scope.spawn(move || writeln!(writer, "{program}"));
            output({ command }.stdin(reader))
        })
    }

    fn ctl_command(&self) -> Command {
        let mut command = match &self.control {
            Control::Container => self.server.tool("rabbitmqctl"),
            Control::Private { erlang, .. } => erlang.command("lib/rabbitmq/sbin/rabbitmqctl"),
        };
        command.args(["--node", &self.name, "--quiet"]);
        command
    }
}

/// `text` as an Erlang binary, whatever characters it has.
pub(super) fn binary(text: &str) -> String {
    let bytes: Vec<_> = text.bytes().map(|byte| byte.to_string()).collect();
    format!("<<{}>>", bytes.join(","))
}

fn decode_hex(hex: &str) -> String {
    let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).expect("the node sent hexadecimal");
    let bytes: Vec<_> = (0..hex.len()).step_by(2).map(byte).collect();
    String::from_utf8_lossy(&bytes).into_owned()
}
