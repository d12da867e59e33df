//! One module for each subcommand: its arguments, and how its results are printed.

mod completions;

use crate::options::Global;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a completion script for a shell
    Completions(completions::Arguments),
}

impl Command {
    pub async fn run(self, _global: &Global) -> anyhow::Result<()> {
        match self {
            Self::Completions(arguments) => completions::run(&arguments),
        }
    }
}
