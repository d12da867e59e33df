//! From the bytes of a file to its virtual hosts.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use serde_json::{Map, Value as Json};

use super::file::{self, File, Parameter, Policy, SECTIONS};
use super::{Definitions, Unsettable, VirtualHost};

/// Why a file cannot be read as RabbitMQ's definitions. It says where.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0}")]
pub struct ParseError(String);

impl Definitions {
    /// Reads what RabbitMQ 3.x or 4.x exports, for a whole cluster or for one virtual host.
    ///
    /// The bytes are UTF-8, or UTF-16 with a byte order mark as PowerShell saves it.
    pub fn parse(bytes: &[u8]) -> Result<Self, ParseError> {
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
        if is_malformed || text.contains('\0') {
            return Err(ParseError("it is not UTF-8 text; save it as UTF-8".into()));
        }
        let json = serde_json::from_str(&text)
            .map_err(|error| ParseError(format!("it is not JSON: {error}")))?;
        check_outline(&json)?;
        // From the text again, so that an error has a line number.
        let file = serde_json::from_str(&text).map_err(|error| ParseError(error.to_string()))?;
        Self::of(file)
    }

    fn of(mut file: File) -> Result<Self, ParseError> {
        let version = file.rabbitmq_version.as_ref().or(file.rabbit_version.as_ref());
        Ok(Self {
            major_version: version.and_then(|version| version.split('.').next()?.parse().ok()),
            unsettable: unsettable(&file),
            users: std::mem::take(&mut file.users),
            permissions: std::mem::take(&mut file.permissions),
            hosts: hosts(file)?,
        })
    }
}

/// Another kind of file, or a misspelt key, would otherwise pass every check by holding nothing.
fn check_outline(json: &Json) -> Result<(), ParseError> {
    let names = SECTIONS.map(|(name, _)| name);
    let foreign = || {
        ParseError(
            "it has no \"queues\", \"exchanges\" or other section of RabbitMQ's definitions; \
             `rabbitmqctl export_definitions FILE` writes those"
                .into(),
        )
    };
    let top = json.as_object().ok_or_else(foreign)?;
    check_spelling(top, &names, || "the file".into())?;
    if !names.iter().any(|name| top.contains_key(*name)) {
        return Err(foreign());
    }
    for (section, fields) in SECTIONS {
        for (index, entry) in json[section].as_array().into_iter().flatten().enumerate() {
            let place = || format!("entry {} of {section:?}", index + 1);
            let entry = entry.as_object();
            let entry = entry.ok_or_else(|| ParseError(format!("{} is no object", place())))?;
            check_spelling(entry, fields, place)?;
        }
    }
    Ok(())
}

fn check_spelling(
    object: &Map<String, Json>,
    known: &[&str],
    place: impl Fn() -> String,
) -> Result<(), ParseError> {
    let fold = |key: &str| {
        let letters = key.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "");
        letters.trim_end_matches('s').to_owned()
    };
    for key in object.keys().filter(|key| !known.contains(&key.as_str())) {
        if let Some(meant) = known.iter().find(|known| fold(known) == fold(key)) {
            let place = place();
            return Err(ParseError(format!(
                "{place} has {key:?}, which RabbitMQ ignores; write {meant:?}"
            )));
        }
    }
    Ok(())
}

fn hosts(file: File) -> Result<Vec<VirtualHost>, ParseError> {
    let names_hosts = file.queues.iter().any(|queue| queue.vhost.is_some())
        || file.exchanges.iter().any(|exchange| exchange.vhost.is_some())
        || file.bindings.iter().any(|binding| binding.vhost.is_some());
    let mut hosts = Hosts { names_hosts, all: BTreeMap::new() };

    for exchange in file.exchanges {
        hosts.of(&exchange.vhost, "exchange", &exchange.name)?.exchanges.push(exchange);
    }
    for queue in file.queues {
        if queue.name.is_empty() {
            return Err(ParseError("a queue has an empty name".into()));
        }
        hosts.of(&queue.vhost, "queue", &queue.name)?.queues.push(queue);
    }
    for binding in file.bindings {
        hosts.of(&binding.vhost, "binding", &binding.name())?.bindings.push(binding);
    }
    for policy in file.policies {
        hosts.of(&policy.vhost, "policy", &policy.name)?.policies.push(policy);
    }
    for Parameter { vhost, name, value, .. } in file.parameters.into_iter().filter(is_policy) {
        let policy: Policy = serde_json::from_value(value)
            .map_err(|error| ParseError(format!("operator policy {name:?}: {error}")))?;
        let host = hosts.of(&vhost, "operator policy", &name)?;
        host.operator_policies.push(Policy { name, vhost, ..policy });
    }

    let named = file.vhosts.into_iter().map(|host| {
        let in_metadata = host.metadata.and_then(|metadata| metadata.default_queue_type);
        (Some(host.name), in_metadata.or(host.default_queue_type))
    });
    let unnamed = file.metadata.map(|metadata| (None, metadata.default_queue_type));
    for (name, default_type) in named.chain(unnamed) {
        if let Some(host) = hosts.all.get_mut(&name) {
            host.default_queue_type = default_type.filter(|name| file::is_set(name));
        }
    }

    let mut hosts: Vec<_> = hosts.all.into_values().collect();
    for host in &mut hosts {
        host.exchanges = once_each(&host.exchanges, "exchange", |exchange| &exchange.name)?;
        host.queues = once_each(&host.queues, "queue", |queue| &queue.name)?;
    }
    Ok(hosts)
}

struct Hosts {
    /// Whether the file is for a whole cluster.
    names_hosts: bool,
    all: BTreeMap<Option<String>, VirtualHost>,
}

impl Hosts {
    fn of(
        &mut self,
        vhost: &Option<String>,
        kind: &str,
        name: &str,
    ) -> Result<&mut VirtualHost, ParseError> {
        if self.names_hosts && vhost.is_none() {
            return Err(ParseError(format!(
                "{kind} {name:?} has no \"vhost\", though other entries have one"
            )));
        }
        let name = vhost.clone().filter(|_| self.names_hosts);
        let host = self.all.entry(name.clone());
        Ok(host.or_insert_with(|| VirtualHost { name, ..VirtualHost::default() }))
    }
}

/// Sorted by name, since RabbitMQ exports in no particular order.
fn once_each<T: Clone + PartialEq>(
    entries: &[T],
    kind: &str,
    name: impl Fn(&T) -> &String,
) -> Result<Vec<T>, ParseError> {
    let mut by_name = BTreeMap::new();
    for entry in entries {
        match by_name.entry(name(entry)) {
            Entry::Vacant(place) => _ = place.insert(entry),
            Entry::Occupied(earlier) if *earlier.get() == entry => {}
            Entry::Occupied(earlier) => {
                let name = earlier.key();
                return Err(ParseError(format!("{kind} {name:?} is defined twice, differently")));
            }
        }
    }
    Ok(by_name.into_values().cloned().collect())
}

fn is_policy(parameter: &Parameter) -> bool {
    parameter.component == "operator_policy"
}

fn unsettable(file: &File) -> Vec<Unsettable> {
    fn section<'a, T: 'a>(
        section: &'static str,
        entries: impl IntoIterator<Item = &'a T>,
        name: impl Fn(&'a T) -> &'a String,
    ) -> Unsettable {
        let mut names: Vec<_> = entries.into_iter().map(|entry| name(entry).clone()).collect();
        names.sort();
        names.dedup();
        Unsettable { section, names }
    }
    let (operator_policies, parameters): (Vec<_>, Vec<_>) =
        file.parameters.iter().partition(|parameter| is_policy(parameter));
    let sections = [
        section("virtual hosts", &file.vhosts, |host| &host.name),
        section("users", &file.users, |user| &user.name),
        section("permissions", &file.permissions, |permission| &permission.user),
        section("topic permissions", &file.topic_permissions, |permission| &permission.user),
        section("policies", &file.policies, |policy| &policy.name),
        section("operator policies", operator_policies, |policy| &policy.name),
        section("parameters", parameters, |parameter| &parameter.name),
        section("global parameters", &file.global_parameters, |parameter| &parameter.name),
    ];
    sections.into_iter().filter(|section| !section.names.is_empty()).collect()
}
