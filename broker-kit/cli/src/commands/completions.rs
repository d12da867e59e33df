//! `broker-kit completions`

use std::io::Write;

use clap::CommandFactory;

#[derive(clap::Args)]
pub struct Arguments {
    /// The shell to complete in
    #[arg(ignore_case = true)]
    shell: clap_complete::Shell,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<()> {
    // The generator panics on a closed pipe, so it writes to memory.
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut crate::Cli::command(), "broker-kit", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}
