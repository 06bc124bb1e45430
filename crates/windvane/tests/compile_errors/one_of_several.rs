use windvane::prelude::*;

struct Pods;

// With exactly one kind owned, the compiler is tempted to blame the argument's type instead.
#[windvane::reconciler(foreign, owns(Deployment))]
impl Reconciler for Pods {
    type Resource = Pod;

    async fn reconcile(&self, _: &Pod, cx: &Context<Self>) -> Result<Next> {
        cx.apply(Service::default()).await?;
        //~ `Pods` has not declared that it owns `Service`
        //~ add `owns(Service)` to the `#[windvane::…]` attribute of `Pods`
        cx.checkpoint().await?;
        //~ `Pods` has no status of its own
        //~ a `foreign` reconciler reports with `cx.event(…)`
        Ok(Next::Done)
    }
}

fn main() {}
