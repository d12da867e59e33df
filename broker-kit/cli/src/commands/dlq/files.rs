//! `broker-kit dlq export` and `broker-kit dlq import`

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use broker_kit::Broker;
use broker_kit::admin::check_export;
use serde_json::json;
use tokio::fs::{self, File};

use super::Choice;
use crate::commands::publish::Tally;
use crate::options::{self, Global, Target};
use crate::output;

#[derive(clap::Args)]
pub struct Export {
    #[command(flatten)]
    choice: Choice,
    /// A new file, which appears only once it is complete [default: standard output]
    file: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct Import {
    #[command(flatten)]
    target: Target,
    /// An export, which is checked to its end before anything is sent [default: standard input]
    file: Option<PathBuf>,
}

pub async fn export(
    global: &Global,
    broker: &Broker,
    Export { choice, file }: Export,
) -> anyhow::Result<()> {
    let browser = choice.admin(broker)?.browse(choice.selection()).await?;
    let Some(path) = file.filter(|path| path != Path::new("-")) else {
        let count = browser.export(tokio::io::stdout(), |_| ()).await?;
        output::note(format_args!("{count} exported"));
        return Ok(());
    };
    // An earlier export may be the only copy of messages that were purged since.
    ensure!(!path.exists(), "{path:?} exists; name a new file");
    let mut partial = path.clone().into_os_string();
    partial.push(".partial");
    let mut file =
        File::create(&partial).await.with_context(|| format!("cannot create {partial:?}"))?;

    let bar = output::progress(Some(choice.reach(browser.depth())));
    let count = browser.export(&mut file, |examined| bar.set_position(examined)).await?;
    bar.finish_and_clear();
    file.sync_all().await.with_context(|| format!("cannot write {partial:?}"))?;
    fs::rename(&partial, &path).await.with_context(|| format!("cannot create {path:?}"))?;
    Ok(output::report(global, &json!({ "exported": count }), format_args!("{count} exported"))?)
}

pub async fn import(
    global: &Global,
    broker: &Broker,
    Import { target, file }: Import,
) -> anyhow::Result<()> {
    let path = file.as_deref();
    // Mending a line and starting again would otherwise repeat the lines before it.
    let total = match path.is_some_and(Path::is_file) {
        true => {
            Some(check_export(options::input(path).await?).await.context("nothing was imported")?)
        }
        false => None,
    };
    let mut tally = Tally::new(global, total);
    let report = target
        .admin(broker)?
        .import(options::input(path).await?, |outcome| tally.add(outcome))
        .await?;
    tally.finish(report, "imported")
}
