//! The settings to run with when some of the manifest's cannot work. Nothing here does I/O.
//!
//! A rejected parameter keeps its last good value, and all others take effect. The lines of `pg_hba` depend on their
//! order, so they fall back together.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use windvane::Result;

use super::protocol::{Parameters, Settings};

/// The manifest's settings, and what PostgreSQL has said about them.
#[derive(Clone, Debug, Default)]
pub struct Trial {
    pub wanted: Settings,
    /// The parameters that PostgreSQL can read, with the last good value in place of any other.
    readable: Parameters,
    /// PostgreSQL's error for each parameter that it cannot read.
    unreadable: BTreeMap<String, String>,
    /// The parameters with which the server or a session has failed to start, each with its last good value and the error.
    unstartable: BTreeMap<String, (Option<String>, String)>,
    hba: Vec<String>,
    /// The first line that could not be loaded, with the error.
    hba_error: Option<String>,
}

impl Trial {
    /// `check` returns PostgreSQL's error for a set of parameters, if it has one.
    pub async fn run(
        wanted: &Settings,
        good: &Settings,
        previous: Option<&Self>,
        check: impl AsyncFn(&Parameters) -> Result<Option<String>>,
    ) -> Result<Self> {
        let mut trial = Self {
            wanted: wanted.clone(),
            readable: wanted.parameters.clone(),
            hba: wanted.hba.clone(),
            ..Self::default()
        };
        if let Some(previous) = previous {
            trial.unstartable.clone_from(&previous.unstartable);
            trial
                .unstartable
                .retain(|name, _| previous.wanted.parameters.get(name) == wanted.parameters.get(name));
        }
        // If PostgreSQL fails with no parameter at all, the cause is elsewhere, and a real start will show it.
        if wanted.parameters.is_empty()
            || check(&wanted.parameters).await?.is_none()
            || check(&Parameters::new()).await?.is_some()
        {
            return Ok(trial);
        }

        trial.readable.clone_from(&good.parameters);
        trial.readable.retain(|name, _| wanted.parameters.contains_key(name));
        if check(&trial.readable).await?.is_some() {
            trial.readable.clear();
        }
        // One parameter may be valid only together with another, so this repeats until it adds none.
        loop {
            let before = trial.readable.clone();
            trial.unreadable.clear();
            for (name, value) in
                wanted.parameters.iter().filter(|(name, value)| before.get(*name) != Some(value))
            {
                let mut candidate = trial.readable.clone();
                candidate.insert(name.clone(), value.clone());
                match check(&candidate).await? {
                    None => trial.readable = candidate,
                    Some(error) => drop(trial.unreadable.insert(name.clone(), error)),
                }
            }
            if trial.readable == before {
                return Ok(trial);
            }
        }
    }

    pub fn in_force(&self) -> Settings {
        let mut parameters = self.readable.clone();
        for (name, (good, _)) in &self.unstartable {
            parameters.remove(name);
            parameters.extend(good.clone().map(|value| (name.clone(), value)));
        }
        Settings { parameters, hba: self.hba.clone() }
    }

    /// Takes back the new parameters that may be why PostgreSQL has failed to start. `reloadable` are the parameters
    /// that take effect without a restart. If a start fails with no new parameter left, none of them was the cause.
    pub fn blame_start(&mut self, error: &str, good: &Settings, reloadable: &BTreeSet<String>) {
        let mut suspects = self.in_force().parameters;
        suspects.retain(|name, value| good.parameters.get(name) != Some(value));
        let is_named = |name: &String, value: &String| {
            error.contains(&format!("\"{name}\"")) || error.contains(&format!("\"{value}\""))
        };
        if suspects.iter().any(|(name, value)| is_named(name, value)) {
            suspects.retain(|name, value| is_named(name, value));
        } else {
            suspects.retain(|name, _| !reloadable.contains(name));
        }
        if suspects.is_empty() {
            self.unstartable.clear();
        }
        for name in suspects.into_keys() {
            let good = good.parameters.get(&name).cloned();
            self.unstartable.insert(name, (good, error.to_owned()));
        }
    }

    /// Takes back a parameter with which no session can start. If its last good value fails too, it gets its default.
    pub fn blame_parameter(&mut self, name: &str, error: &str, good: &Settings) {
        let failed = self.in_force().parameters.remove(name);
        let fallback = good.parameters.get(name).filter(|good| Some(*good) != failed.as_ref()).cloned();
        let (value, _) = self.unstartable.entry(name.to_owned()).or_insert((None, error.to_owned()));
        *value = fallback;
    }

    /// Reacts to a line that PostgreSQL cannot load. `index` counts among the lines that are in force.
    ///
    /// With no good lines to go back to, the line rejects the connections that it matches. Leaving it out would hand
    /// them to a later line, which may ask for less.
    pub fn blame_hba_line(&mut self, index: usize, error: &str, good: &Settings) {
        let line = self.hba.get(index).cloned().unwrap_or_default();
        if self.hba_error.is_none() {
            self.hba_error = Some(format!("pg_hba line \"{}\": {error}", line.trim()));
            if !good.hba.is_empty() && good.hba != self.hba {
                return self.hba.clone_from(&good.hba);
            }
        }
        match with_method_reject(&line) {
            Some(rejecting) if rejecting != line => self.hba[index] = rejecting,
            _ => self.hba.truncate(index.min(self.hba.len().saturating_sub(1))),
        }
    }

    pub fn rejected_parameters(&self) -> BTreeSet<String> {
        self.unreadable.keys().chain(self.unstartable.keys()).cloned().collect()
    }

    pub fn is_hba_rejected(&self) -> bool {
        self.hba_error.is_some()
    }

    /// Quotes each setting that is not in force, with PostgreSQL's error.
    pub fn refusal(&self) -> Option<String> {
        let unstartable = self.unstartable.iter().map(|(name, (_, error))| (name, error));
        let quote = |(name, error): (&String, &String)| {
            Some(format!("parameter {name} = '{}': {error}", self.wanted.parameters.get(name)?))
        };
        let parameters = self.unreadable.iter().chain(unstartable).filter_map(quote);
        let quotes = Vec::from_iter(parameters.chain(self.hba_error.clone()));
        (!quotes.is_empty()).then(|| quotes.join("; "))
    }
}

/// The same connection type, database, user and address, with the method `reject`.
fn with_method_reject(line: &str) -> Option<String> {
    let fields = Vec::from_iter(line.split_whitespace());
    let has_netmask = fields.get(4).is_some_and(|field| field.parse::<IpAddr>().is_ok());
    let count = if *fields.first()? == "local" { 3 } else { 4 + usize::from(has_netmask) };
    Some(format!("{} reject", fields.get(..count)?.join(" ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(parameters: &[(&str, &str)], hba: &[&str]) -> Settings {
        let parameters = parameters.iter().map(|(name, value)| (name.to_string(), value.to_string()));
        Settings { parameters: parameters.collect(), hba: hba.iter().map(ToString::to_string).collect() }
    }

    /// Refuses the value `bad`, and `a_needs_z` without `z`.
    async fn trial(wanted: &Settings, good: &Settings) -> Trial {
        let check = async |parameters: &Parameters| {
            let lacks_z = parameters.contains_key("a_needs_z") && !parameters.contains_key("z");
            Ok((lacks_z || parameters.values().any(|value| value == "bad")).then(|| "refused".to_owned()))
        };
        Trial::run(wanted, good, None, check).await.unwrap()
    }

    #[tokio::test]
    async fn a_bad_parameter_keeps_its_last_good_value_and_the_others_take_effect() {
        let good = settings(&[("work_mem", "9MB"), ("removed", "1")], &[]);
        let wanted =
            settings(&[("a_needs_z", "1"), ("new", "bad"), ("work_mem", "bad"), ("z", "1")], &["line"]);
        let trial = trial(&wanted, &good).await;
        assert_eq!(
            trial.in_force(),
            settings(&[("a_needs_z", "1"), ("work_mem", "9MB"), ("z", "1")], &["line"])
        );
        assert_eq!(
            trial.refusal().unwrap(),
            "parameter new = 'bad': refused; parameter work_mem = 'bad': refused"
        );
    }

    #[tokio::test]
    async fn a_failed_start_is_blamed_on_parameters_that_need_a_restart_until_it_fails_without_them() {
        let wanted = settings(&[("huge_pages", "on"), ("work_mem", "9MB")], &[]);
        let good = Settings::default();
        let reloadable = BTreeSet::from(["work_mem".to_owned()]);
        let mut trial = trial(&wanted, &good).await;
        trial.blame_start("could not map shared memory", &good, &reloadable);
        assert_eq!(trial.in_force(), settings(&[("work_mem", "9MB")], &[]));
        trial.blame_start("could not map shared memory", &good, &reloadable);
        assert_eq!((trial.in_force(), trial.refusal()), (wanted, None));
    }

    #[tokio::test]
    async fn a_library_that_sessions_cannot_load_is_replaced_by_the_last_good_one_and_then_by_none() {
        let name = "session_preload_libraries";
        let good = settings(&[(name, "old")], &[]);
        let mut trial = trial(&settings(&[(name, "typo")], &[]), &good).await;
        trial.blame_parameter(name, "no typo", &good);
        assert_eq!(trial.in_force(), good);
        trial.blame_parameter(name, "no old", &good);
        assert_eq!(trial.in_force(), Settings::default());
        assert_eq!(trial.refusal().unwrap(), "parameter session_preload_libraries = 'typo': no typo");
    }

    #[tokio::test]
    async fn a_bad_hba_line_never_lets_anybody_else_in() {
        let wanted =
            settings(&[], &["host all +admins ::1 ffff:: pam x=1", "host a b all md5", "garbage", "last"]);
        let good = settings(&[], &["hostssl all all all md5"]);
        let mut with_good = trial(&wanted, &good).await;
        with_good.blame_hba_line(0, "no PAM", &good);
        assert_eq!(with_good.in_force(), good);

        let none = Settings::default();
        let mut without = trial(&wanted, &none).await;
        without.blame_hba_line(0, "no PAM", &none);
        without.blame_hba_line(2, "invalid type", &none);
        assert_eq!(without.in_force().hba, ["host all +admins ::1 ffff:: reject", "host a b all md5"]);
        assert_eq!(without.refusal().unwrap(), "pg_hba line \"host all +admins ::1 ffff:: pam x=1\": no PAM");
    }
}
