use windvane::prelude::*;

struct Unmarked;

#[windvane::reconciler(owns(Service))]
impl Reconciler for Unmarked {
    type Resource = Pod;

    async fn reconcile(&self, _: &Pod, _: &Context<Self>) -> Result<Next> {
        Ok(Next::Done)
    }
}

fn main() {}
