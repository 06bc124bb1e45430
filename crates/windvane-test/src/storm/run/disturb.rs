//! What a fault does before, during and after a step. Those that strike at a request are the proxy's.

use std::time::Duration;

use http::Method;
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::{Flow, POLL, Player};
use crate::storm::{
    baseline::pointer,
    fault::Sort,
    scenario::{Action, Step},
    stage::Place,
    world::Entry,
};

/// How long the operator must be silent before what a watch has held back is let go.
pub(super) const LAG: Duration = Duration::from_millis(400);
/// An operator that spins on a stale view is never silent.
const LONGEST_LAG: Duration = Duration::from_millis(1500);

impl Player<'_> {
    pub(super) fn sort(&self) -> Sort {
        if self.fault.strikes_in(self.step) { self.fault.sort } else { Sort::None }
    }

    /// What a fault does before the user acts.
    pub(super) fn arm(&self) {
        let (scene, sort) = (self.scene, self.sort());
        {
            let state = &mut *scene.state();
            (state.writes, state.reads, state.is_slow) = (0, 0, sort == Sort::Slow);
            state.trap = self.fault.place().filter(|_| sort != Sort::None).map(|place| (sort, place));
        }
        match sort {
            Sort::Slow => scene.strike("the server is slow"),
            Sort::Outage => {
                scene.kill();
                scene.strike("the operator is down");
            }
            Sort::WatchLag | Sort::WatchSkip | Sort::WatchGone => self.hold(),
            Sort::Foreground if self.is_foreground_deletion() => self.freeze_operator(),
            _ => {}
        }
    }

    fn hold(&self) {
        let target = &self.fault.target;
        self.scene.weather.send_modify(|weather| weather.held = Some(target.clone()));
        self.scene.strike(format_args!(
            "events of {} are held back",
            if target.is_empty() { "every kind" } else { target }
        ));
    }

    /// What a fault does between the user's action and the wait. Returns whether to wait.
    pub(super) async fn disturb(&mut self) -> Flow<bool> {
        if self.sort() == Sort::Outage {
            // Time for Kubernetes to do its part, such as to collect garbage.
            sleep(LAG).await;
        }
        if self.is_foreground_deletion() {
            self.let_garbage_collector_go_first().await?;
        }
        if self.scene.weather.borrow().held.is_none() {
            return Ok(true);
        }
        self.rest(LAG, LONGEST_LAG).await?;
        let steps = &self.stage.scenario.steps;
        // A user waits where the scenario says so, and for a deletion to end. And the next step may need
        // what this one makes.
        let is_lingering = self
            .scene
            .state()
            .world
            .ours()
            .any(|(_, entry)| entry.exists && entry.object["metadata"]["deletionTimestamp"].is_string());
        let is_about_their_own = |next: &Step| {
            let applied = |name: &String| {
                steps.iter().any(|step| matches!(&step.action, Action::Apply(all) if all.iter().any(|one| one["metadata"]["name"] == *name)))
            };
            next.action.targets().iter().all(|target| applied(&target.name))
        };
        if self.sort() == Sort::WatchSkip
            && steps[self.step].waits.is_empty()
            && !is_lingering
            && steps.get(self.step + 1).is_some_and(is_about_their_own)
        {
            return Ok(false);
        }
        self.release(self.fault.sort != Sort::WatchLag);
        Ok(true)
    }

    fn release(&self, expire: bool) {
        self.scene.note(
            "storm",
            if expire { "those watches end with 410 Gone" } else { "the events are let through" },
            None,
        );
        self.scene.weather.send_modify(|weather| {
            let held = weather.held.take().unwrap_or_default();
            if expire {
                (weather.era, weather.expired) = (weather.era + 1, held);
            }
        });
        self.scene.state().stir();
    }

    /// What a fault does once a step has settled, after which it must settle the same again.
    pub(super) async fn disturb_afterwards(&mut self) -> Flow {
        let scene = self.scene;
        match self.sort() {
            Sort::StaleRestart => {
                scene.kill();
                scene.strike("the operator is killed");
                if !self.fault.target.is_empty() {
                    scene.state().stale =
                        Some((self.fault.target.clone(), self.revisions[self.step].clone()));
                    self.hold();
                    self.rest(LAG, self.stage.patience().min(LONGEST_LAG * 2)).await?;
                    scene.state().stale = None;
                    self.release(false);
                }
            }
            Sort::StartError => {
                scene.kill();
                let mut state = scene.state();
                (state.reads, state.trap) =
                    (0, self.fault.target.parse().ok().map(|place| (Sort::ReadError, place)));
            }
            // Clients wait longer after each 410, which would soon be minutes.
            _ if matches!(self.fault.sort, Sort::WatchSkip | Sort::WatchGone)
                && self.fault.steps.last().is_none_or(|last| *last > self.step) =>
            {
                scene.kill();
            }
            Sort::ChildDeleted | Sort::ChildEdited => self.by_hand().await?,
            Sort::Restore => self.restore().await?,
            Sort::Orphan => self.orphan().await?,
            _ => return Ok(()),
        }
        self.settle().await
    }

    async fn by_hand(&mut self) -> Flow {
        let (scene, label) = (self.scene, self.fault.child());
        let Some(baseline) = self.baseline else { return Ok(()) };
        let find = |(place, entry): (&Place, &Entry)| {
            (entry.exists && baseline.naming.label(&scene.namespace, place, entry) == label)
                .then(|| (place.path(), entry.sent.clone()))
        };
        let Some((path, sent)) = scene.state().world.ours().find_map(find) else { return Ok(()) };
        let version = scene.state().world.version;
        let mut deed = None;
        if self.sort() == Sort::ChildDeleted {
            self.stage
                .call(Method::DELETE, &path, "application/json", &json!({"propagationPolicy": "Background"}))
                .await?;
            deed = Some(format!("{label} is deleted by hand"));
        }
        for (field, value) in
            baseline.edits(&label, self.step, &sent).into_iter().filter(|_| self.sort() == Sort::ChildEdited)
        {
            let patch = json!([{"op": "replace", "path": pointer(&field), "value": value}]);
            // Some fields cannot be changed.
            if self
                .stage
                .call(
                    Method::PATCH,
                    &format!("{path}?fieldManager=by-hand"),
                    "application/json-patch+json",
                    &patch,
                )
                .await
                .is_ok()
            {
                deed = Some(format!("{label} has its {} edited by hand", field.join(".")));
                break;
            }
        }
        if let Some(deed) = deed {
            scene.strike(deed);
            self.edits_by_hand += 1;
            // Until our watch has brought it, all would seem well.
            let seen = async {
                while scene.state().world.version == version {
                    sleep(POLL).await;
                }
            };
            let _ = timeout(self.stage.patience(), seen).await;
        }
        Ok(())
    }
}
