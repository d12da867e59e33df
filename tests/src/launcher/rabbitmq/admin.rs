//! Administering and inspecting a node.

use super::RabbitMq;
use super::eval::binary;
use crate::wait_until;

/// Who RabbitMQ's log says made a change.
const ACTOR: &str = r#"<<"broker-kit-tests">>"#;

/// The names that a user may configure, write to and read from, as regular expressions.
#[derive(Debug, Clone, Copy)]
pub struct Permissions<'a> {
    /// Declaring and deleting.
    pub configure: &'a str,
    /// Publishing, and being a binding's destination.
    pub write: &'a str,
    /// Consuming, and being a binding's source.
    pub read: &'a str,
}

impl Permissions<'_> {
    /// Everything.
    pub const ALL: Self = Self { configure: ".*", write: ".*", read: ".*" };
}

/// A shortage that makes a broker block publishers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Alarm {
    /// Above the memory watermark.
    Memory,
    /// Below the limit of free disk space.
    Disk,
}

/// A client's connection, as the broker sees it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ConnectionInfo {
    /// The client's `connection_name`, or empty.
    pub name: String,
    /// Who logged in.
    pub user: String,
    /// The virtual host.
    pub vhost: String,
    /// `running`, `flow`, `blocking`, `blocked` and so on.
    pub state: String,
    /// How many channels are open.
    pub channels: u64,
    /// The agreed heartbeat, in seconds.
    pub heartbeat: u64,
}

/// What a queue holds at this moment, not as of the broker's last round of statistics.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct QueueCounts {
    /// Waiting for delivery.
    pub ready: u64,
    /// Delivered and not yet settled.
    pub unacked: u64,
    /// Subscribed consumers.
    pub consumers: u64,
}

impl RabbitMq {
    /// The version, such as `4.2.5`.
    pub fn version(&self) -> String {
        self.eval_rows("[[rabbit_misc:version()]]").concat().concat()
    }

    /// Adds a user without permissions, or changes the password of one that exists.
    pub fn add_user(&self, user: &str, password: &str) {
        let (user, password) = (binary(user), binary(password));
        self.eval(&format!(
            "ok = case rabbit_auth_backend_internal:lookup_user({user}) of
                 {{ok, _}} -> rabbit_auth_backend_internal:change_password({user}, {password}, {ACTOR});
                 _ -> rabbit_auth_backend_internal:add_user({user}, {password}, {ACTOR})
             end"
        ));
    }

    /// Adds a virtual host, in which `guest` may do everything.
    pub fn add_vhost(&self, vhost: &str) {
        self.eval(&format!("ok = rabbit_vhost:add({}, {ACTOR})", binary(vhost)));
        self.set_permissions("guest", vhost, Permissions::ALL);
    }

    /// Replaces what a user may do in a virtual host.
    pub fn set_permissions(&self, user: &str, vhost: &str, permissions: Permissions<'_>) {
        let Permissions { configure, write, read } = permissions;
        let arguments = [user, vhost, configure, write, read].map(binary).join(", ");
        self.eval(&format!(
            "ok = rabbit_auth_backend_internal:set_permissions({arguments}, {ACTOR})"
        ));
    }

    /// The open connections to this node.
    pub fn connections(&self) -> Vec<ConnectionInfo> {
        let rows = self.eval_connections(r#"[Name, User, Vhost, State, Channels, Heartbeat]"#);
        let info = |row: Vec<String>| {
            let [name, user, vhost, state, channels, heartbeat] =
                row.try_into().expect("six cells");
            ConnectionInfo {
                name,
                user,
                vhost,
                state,
                channels: number(&channels),
                heartbeat: number(&heartbeat),
            }
        };
        rows.into_iter().map(info).collect()
    }

    /// Closes every connection to this node with code 320, as an operator would. Returns how many.
    pub fn close_all_connections(&self) -> usize {
        self.close_connections_named("")
    }

    /// Closes the connections whose `connection_name` begins with `prefix`, which spares other
    /// tests on a shared node. Returns how many.
    pub fn close_connections_named(&self, prefix: &str) -> usize {
        let rows = self.eval_connections(&format!(
            r#"case binary:longest_common_prefix([Name, {}]) of
                   {} -> [closed || ok <- [catch rabbit_reader:shutdown(Pid, "closed by a test")]];
                   _ -> []
               end"#,
            binary(prefix),
            prefix.len()
        ));
        rows.concat().len()
    }

    /// Evaluates `row` for each connection. One that is opening or ends meanwhile is left out.
    fn eval_connections(&self, row: &str) -> Vec<Vec<String>> {
        self.eval_rows(&format!(
            r#"[{row} || Pid <- rabbit_networking:local_connections(),
                [{{_, Properties}}, {{_, User}}, {{_, Vhost}}, {{_, State}}, {{_, Channels}}, {{_, Heartbeat}}]
                    <- [catch rabbit_reader:info(Pid, [client_properties, user, vhost, state, channels, timeout])],
                is_list(Properties), is_binary(Vhost),
                Name <- [case rabbit_misc:table_lookup(Properties, <<"connection_name">>) of
                             {{longstr, Given}} -> Given;
                             _ -> <<>>
                         end]]"#
        ))
    }

    /// The counts of a classic or quorum queue in `/`, or `None` if there is no such queue.
    pub fn queue(&self, name: &str) -> Option<QueueCounts> {
        self.queue_in("/", name)
    }

    /// [`Self::queue`] in another virtual host.
    pub fn queue_in(&self, vhost: &str, name: &str) -> Option<QueueCounts> {
        // The usual figures of a quorum queue lag by up to 5 s, so ask its state machine. One
        // that is being declared is listed before that can answer. The local member is asked,
        // since the queue's record names a dead leader for a while.
        let rows = self.eval_queue(
            vhost,
            name,
            "case amqqueue:get_type(Queue) of
                 rabbit_quorum_queue ->
                     {Member, _} = amqqueue:get_pid(Queue),
                     Ask = fun Again(Tries) ->
                         case ra:leader_query({Member, node()}, fun rabbit_fifo:overview/1) of
                             {error, _} when Tries > 0 -> timer:sleep(20), Again(Tries - 1);
                             Answer -> Answer
                         end
                     end,
                     {ok, {_, Overview}, _} = Ask(100),
                     [maps:get(Key, Overview) || Key <- [num_ready_messages, num_checked_out, num_consumers]];
                 _ ->
                     [N || {_, N} <- rabbit_amqqueue:info(Queue, [messages_ready, messages_unacknowledged, consumers])]
             end",
        )?;
        let [ready, unacked, consumers] = [0, 1, 2].map(|cell| number(&rows[cell]));
        Some(QueueCounts { ready, unacked, consumers })
    }

    /// Deletes a queue in `/` behind its consumers' backs. Panics if there is none.
    pub fn delete_queue(&self, name: &str) {
        let delete =
            format!("{{ok, _}} = rabbit_amqqueue:delete(Queue, false, false, {ACTOR}), []");
        assert!(self.eval_queue("/", name, &delete).is_some(), "there is no queue {name:?}");
    }

    /// Evaluates `row` with `Queue` bound, if the queue exists.
    pub(super) fn eval_queue(&self, vhost: &str, name: &str, row: &str) -> Option<Vec<String>> {
        let (vhost, name) = (binary(vhost), binary(name));
        let lookup = format!("rabbit_amqqueue:lookup(rabbit_misc:r({vhost}, queue, {name}))");
        self.eval_rows(&format!("[begin {row} end || {{ok, Queue}} <- [{lookup}]]")).pop()
    }

    /// Moves the alarm's limit out of reach, and returns when the alarm is in force.
    pub fn raise_alarm(&self, alarm: Alarm) {
        self.eval(match alarm {
            Alarm::Memory => "vm_memory_monitor:set_vm_memory_high_watermark({absolute, 1})",
            Alarm::Disk => "rabbit_disk_monitor:set_disk_free_limit(1 bsl 60)",
        });
        wait_until("the alarm is raised", || self.has_alarm(alarm));
    }

    /// Puts the configured limit back, and returns when the alarm is over.
    pub fn clear_alarm(&self, alarm: Alarm) {
        let (key, set) = match alarm {
            Alarm::Memory => {
                ("vm_memory_high_watermark", "vm_memory_monitor:set_vm_memory_high_watermark")
            }
            Alarm::Disk => ("disk_free_limit", "rabbit_disk_monitor:set_disk_free_limit"),
        };
        self.eval(&format!("{{ok, Limit}} = application:get_env(rabbit, {key}), {set}(Limit)"));
        wait_until("the alarm is cleared", || !self.has_alarm(alarm));
    }

    /// Whether this node has the alarm.
    pub fn has_alarm(&self, alarm: Alarm) -> bool {
        let resource = match alarm {
            Alarm::Memory => "memory",
            Alarm::Disk => "disk",
        };
        let key = format!("{{resource_limit, {resource}, node()}}");
        self.eval(&format!("lists:keymember({key}, 1, rabbit_alarm:get_alarms())")) == "true"
    }
}

fn number(cell: &str) -> u64 {
    cell.parse().unwrap_or_else(|_| panic!("the node sent {cell:?} for a number"))
}
