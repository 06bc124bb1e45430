//! An operator that keeps a ConfigMap of the same name and data for each `MyCustomConfigMap`.

use std::collections::BTreeMap;

use windvane::prelude::*;

/// A MyCustomConfigMap maintains a ConfigMap that has the same name and exactly the data in `spec.data`.
#[windvane::resource(group = "demo.windvane.dev", version = "v1beta1", shortname = "mccm")]
pub struct MyCustomConfigMapSpec {
    /// The data of the ConfigMap. Keys may contain letters, digits, `-`, `_` and `.`. The total size is limited to 1
    /// MiB.
    #[serde(default)]
    pub data: BTreeMap<String, String>,
}

struct ConfigMaps;

#[windvane::reconciler(owns(ConfigMap))]
impl Reconciler for ConfigMaps {
    type Resource = MyCustomConfigMap;

    async fn reconcile(&self, custom: &MyCustomConfigMap, cx: &Context<Self>) -> Result<Next> {
        let config_map = build::config_map(&custom.name_any(), &custom.spec.data);
        cx.apply(config_map).exclusive(["data"]).exclusive(["binaryData"]).await?;
        Ok(Next::Done)
    }
}

/// The operator.
pub fn operator() -> Operator {
    Operator::new("custom-config-map").control(ConfigMaps)
}

#[cfg(test)]
mod tests;
