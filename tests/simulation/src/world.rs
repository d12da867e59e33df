//! The random schedule: who acts next, and when the network fails.

use std::time::{Duration, Instant};

use amqp_engine::{ConnectOptions, Error, Heartbeat, PublishLimits};
use bytes::BytesMut;

use crate::app::{App, Context, Operation};
use crate::broker::{Broker, Event};
use crate::driver::{Driver, Socket};
use crate::ledger::{Ledger, check};
use crate::{Dice, Tally};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Conduct {
    Honest,
    Hostile,
}

#[derive(Clone, Copy)]
enum Step {
    App(Operation),
    Broker(Event),
    RunDriver,
    RunBroker,
    RunTasks,
    /// All three, a few times over.
    RunAll,
    PassTime,
    Stall,
    Cut,
    Calm,
    /// Cancel, settle and close, in the order that loses acks on a quorum queue.
    WindDown,
}

/// Each step with its usual weight. A seed leaves some out and triples others, so that rare
/// combinations get their turn.
const STEPS: &[(Step, usize)] = &[
    (Step::App(Operation::Open), 4),
    (Step::App(Operation::Attach), 3),
    (Step::App(Operation::Publish), 14),
    (Step::App(Operation::Call), 5),
    (Step::App(Operation::Get), 3),
    (Step::App(Operation::EndTransaction), 2),
    (Step::App(Operation::Consume), 7),
    (Step::App(Operation::Settle), 10),
    (Step::App(Operation::Cancel), 3),
    (Step::App(Operation::DropConsumer), 1),
    (Step::App(Operation::DropCall), 2),
    (Step::App(Operation::DropReceipt), 2),
    (Step::App(Operation::Close), 1),
    (Step::App(Operation::Release), 1),
    (Step::App(Operation::UpdateSecret), 1),
    (Step::Broker(Event::Reply), 6),
    (Step::Broker(Event::Confirm), 8),
    (Step::Broker(Event::Deliver), 8),
    (Step::RunDriver, 10),
    (Step::RunBroker, 8),
    (Step::RunTasks, 5),
    (Step::RunAll, 14),
    (Step::PassTime, 5),
    (Step::Calm, 2),
    (Step::WindDown, 1),
];

/// These strike one time in three that they come up.
const FAULTS: &[Step] = &[
    Step::App(Operation::Disconnect),
    Step::Broker(Event::DeleteQueue),
    Step::Broker(Event::CloseChannel),
    Step::Broker(Event::CloseConnection),
    Step::Broker(Event::ToggleBlocked),
    Step::Stall,
    Step::Cut,
];

/// More rounds than any backlog here takes.
const MAX_ROUNDS: usize = 100_000;

const TICK: Duration = Duration::from_millis(1);
const MAX_PAUSES: usize = 50;

pub struct World {
    dice: Dice,
    conduct: Conduct,
    now: Instant,
    ledger: Ledger,
    app: App,
    link: Link,
}

/// One connection.
struct Link {
    driver: Driver,
    socket: Socket,
    broker: Broker,
    /// Whether the broker neither reads nor writes.
    stalled: bool,
}

impl Link {
    fn new(dice: &mut Dice, now: Instant) -> Self {
        let mut options = ConnectOptions::new("model", 0);
        options.heartbeat = match dice.pick(&[0, 0, 4, 4, 1]) {
            0 => Heartbeat::Off,
            seconds => Heartbeat::Every(Duration::from_secs(seconds)),
        };
        options.close_timeout = Duration::from_secs(2);
        options.publish_limits = limits(dice);
        let capacity = dice.pick(&[1 << 20, 65_536, 2048]);
        Self {
            driver: Driver::new(&options, now),
            socket: Socket { to_broker: BytesMut::new(), to_client: BytesMut::new(), capacity },
            broker: Broker::new(dice),
            stalled: false,
        }
    }
}

impl World {
    pub fn new(mut dice: Dice, conduct: Conduct) -> Self {
        let now = Instant::now();
        let (app, link) = (App::new(limits(&mut dice), &mut dice), Link::new(&mut dice, now));
        Self { dice, conduct, now, ledger: Ledger::default(), app, link }
    }

    pub fn run(mut self, steps: usize) -> Tally {
        let mut menu = vec![Some(Step::RunAll), Some(Step::App(Operation::Open))];
        for &(step, weight) in STEPS {
            menu.extend(std::iter::repeat_n(Some(step), weight * self.dice.pick(&[1, 1, 1, 3, 0])));
        }
        menu.extend(std::iter::repeat_n(None, self.dice.pick(&[0, 4, 20])));
        if self.conduct == Conduct::Hostile {
            menu.extend([Some(Step::Broker(Event::Lie)); 16]);
        }

        self.log_in();
        for _ in 0..steps {
            match self.dice.pick(&menu) {
                Some(step) => self.step(step),
                None if self.dice.one_in(3) => {
                    let fault = self.dice.pick(FAULTS);
                    self.step(fault);
                }
                None => {}
            }
            self.reconnect_if_ended();
        }
        self.finish();
        self.ledger.tally
    }

    fn step(&mut self, step: Step) {
        match step {
            Step::App(operation) => self.with_app(|app, context| app.perform(operation, context)),
            Step::Broker(event) => self.link.broker.act(event, &mut self.ledger, &mut self.dice),
            Step::RunDriver => _ = self.run_driver(),
            Step::RunBroker => _ = self.run_broker(),
            Step::RunTasks => self.with_app(App::poll),
            Step::RunAll => {
                for _ in 0..=self.dice.below(4) {
                    self.run_driver();
                    self.step(Step::Broker(Event::Reply));
                    self.run_broker();
                    self.with_app(App::poll);
                }
            }
            Step::PassTime => {
                let micros = self.dice.pick(&[100, 100, 1000, 1000, 20_000, 300_000, 2_500_000]);
                self.pass_time(Duration::from_micros(micros));
            }
            Step::Stall => self.link.stalled ^= true,
            Step::Cut => self.cut(),
            Step::Calm => self.calm(),
            Step::WindDown => {
                use Operation::{Cancel, Close, Consume, Settle};
                for operations in [&[Consume; 2][..], &[Cancel; 6], &[Settle, Settle, Close]] {
                    self.step(Step::Broker(Event::Deliver));
                    operations.iter().for_each(|&operation| self.step(Step::App(operation)));
                    self.calm();
                }
            }
        }
    }

    fn with_app<T>(&mut self, act: impl FnOnce(&mut App, &mut Context<'_>) -> T) -> T {
        let Self { dice, now, ledger, app, link, .. } = self;
        act(app, &mut Context { driver: &mut link.driver, ledger, dice, now: *now })
    }

    fn run_driver(&mut self) -> bool {
        self.link.driver.run(&mut self.link.socket, self.now, &mut self.dice)
    }

    fn run_broker(&mut self) -> bool {
        let Link { broker, socket, stalled, .. } = &mut self.link;
        !*stalled && broker.exchange(socket, &mut self.ledger, &mut self.dice)
    }

    /// Stops at each of the driver's deadlines on the way.
    fn pass_time(&mut self, span: Duration) {
        let end = self.now + span;
        self.step(Step::Broker(Event::Heartbeat));
        for _ in 0..MAX_ROUNDS {
            let Some(deadline) = self.link.driver.deadline.filter(|&next| next <= end) else {
                self.now = end;
                return self.with_app(App::keep_deadlines);
            };
            self.now = self.now.max(deadline);
            self.run_driver();
        }
        panic!("the driver's deadline does not move");
    }

    fn cut(&mut self) {
        self.link.driver.request().abort(std::io::Error::other("cut").into());
        self.run_driver();
    }

    /// Lets the broker answer everything, and checks that nothing is left waiting. Too little time
    /// passes for a heartbeat to make up for a lost wake-up.
    fn calm(&mut self) {
        self.link.stalled = false;
        self.come_to_rest();
        // Large bodies may pause for a tick after each window, so one tick can lead to the next.
        for _ in 0..MAX_PAUSES {
            self.pass_time(2 * TICK);
            self.come_to_rest();
            if self.link.driver.deadline.is_none_or(|next| next > self.now + TICK) {
                break;
            }
        }
        if self.link.driver.cause.is_none() {
            self.with_app(App::check_at_rest);
        }
    }

    fn come_to_rest(&mut self) {
        for _ in 0..MAX_ROUNDS {
            self.with_app(App::poll);
            self.link.broker.catch_up(&mut self.ledger, &mut self.dice);
            if !(self.run_driver() | self.run_broker()) {
                return;
            }
        }
        panic!("the connection does not come to rest");
    }

    fn log_in(&mut self) {
        if self.conduct == Conduct::Honest || !self.dice.one_in(8) {
            self.come_to_rest();
        }
    }

    fn reconnect_if_ended(&mut self) {
        let Some(cause) = self.link.driver.cause.clone() else { return };
        // What was written may still arrive.
        let Link { broker, socket, driver, .. } = &mut self.link;
        broker.read_the_rest(socket, &mut self.ledger, &mut self.dice);
        // A close during the login just drops the socket.
        if driver.has_logged_in || !matches!(cause, Error::Closed) {
            broker.check_end(&cause, &mut self.ledger);
        }
        self.with_app(|app, context| app.connection_ended(&cause, context));
        self.link = Link::new(&mut self.dice, self.now);
        self.log_in();
    }

    /// Sends what the lasting log still holds, and closes with work under way.
    fn finish(&mut self) {
        if self.ledger.lied {
            self.cut();
        }
        self.link.stalled = false;
        self.step(Step::App(Operation::Settle));
        self.step(Step::App(Operation::Disconnect));
        self.calm();
        let cause = &self.link.driver.cause;
        assert!(cause.is_some(), "the close did not end");
        check!(self.ledger, !matches!(cause, Some(Error::Protocol(_))), "{cause:?}");

        // Each message to a missing exchange may cost two channels.
        for _ in 0..=2 * self.ledger.publishes.len() + 2 {
            self.reconnect_if_ended();
            if self.app.is_done() || self.ledger.lied {
                break;
            }
            self.step(Step::App(Operation::Attach));
            self.calm();
        }
        self.with_app(App::check_finished);
        self.ledger.check_resend_order();
    }
}

fn limits(dice: &mut Dice) -> PublishLimits {
    let mut limits = PublishLimits::default();
    limits.messages = dice.pick(&[limits.messages, 16, 3]);
    limits.bytes = dice.pick(&[limits.bytes, limits.bytes, 20_000]);
    limits
}
