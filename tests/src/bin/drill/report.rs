//! What a drill found, as a row of a Markdown table.

use std::time::Duration;

use crate::ledger::Tally;

pub const RESUME_LIMIT: Duration = Duration::from_millis(2500);

pub const HEADER: &str = "\
| drill                        | confirmed | not sent | unknown |  lost | duplicated | resume s | broker s | late s | result | notes
|------------------------------|----------:|---------:|--------:|------:|-----------:|---------:|---------:|-------:|--------|------";

#[derive(Default)]
pub struct Report {
    pub tally: Tally,
    pub resumes: Vec<Resume>,
    pub overrun: Duration,
    /// The share of items that were seen in packs.
    pub packed: Option<f64>,
    pub notes: Vec<String>,
    pub breaches: Vec<String>,
}

/// How long flow took to resume after one fault.
#[derive(Debug, Clone, Copy)]
pub struct Resume {
    pub kit: Duration,
    /// The same for the witness: how long the broker took no message from anyone.
    pub broker: Option<Duration>,
}

impl Resume {
    /// No client can resume before the queue does. Where the queue took most of the limit, the
    /// limit runs from its return, and the row says so.
    fn is_the_brokers_delay(self) -> bool {
        self.broker
            .is_some_and(|broker| broker >= RESUME_LIMIT / 2 && self.kit <= broker + RESUME_LIMIT)
    }
}

impl Report {
    pub fn require(&mut self, holds: bool, breach: impl Into<String>) {
        if !holds {
            self.breaches.push(breach.into());
        }
    }

    /// Turns the times to resume into breaches or notes.
    pub fn judge_resumes(&mut self) {
        for resume in self.resumes.iter().filter(|resume| resume.kit > RESUME_LIMIT) {
            let (kit, broker) = (resume.kit, resume.broker.unwrap_or_default());
            if resume.is_the_brokers_delay() {
                self.notes.push(format!(
                    "**over the limit**: {broker:.1?} of {kit:.1?} was the broker's"
                ));
            } else {
                self.breaches.push(format!("flow resumed only after {kit:.2?}"));
            }
        }
    }

    pub fn row(&self, name: &str) -> String {
        let Tally { confirmed, not_sent, unknown, refused, duplicated, .. } = self.tally;
        let seconds = |time: Option<Duration>| {
            time.map_or("-".into(), |time| format!("{:.2}", time.as_secs_f64()))
        };
        let slowest = self.resumes.iter().max_by_key(|resume| resume.kit);
        let resume = seconds(slowest.map(|resume| resume.kit));
        let broker = seconds(slowest.and_then(|resume| resume.broker));
        let (lost, late) = (self.tally.lost.len(), seconds(Some(self.overrun)));
        let result = if self.breaches.is_empty() { "ok" } else { "BREACH" };

        let mut notes = [&self.breaches[..], &self.notes].concat();
        notes.extend((refused > 0).then(|| format!("{refused} refused")));
        notes.extend(self.packed.map(|share| format!("{:.0}% in packs", share * 100.0)));
        format!(
            "| {name:28} | {confirmed:9} | {not_sent:8} | {unknown:7} | {lost:5} | {duplicated:10} \
             | {resume:>8} | {broker:>8} | {late:>6} | {result:6} | {}",
            notes.join("; ")
        )
    }
}
