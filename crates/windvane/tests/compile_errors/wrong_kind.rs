use windvane::prelude::*;

struct Unmarked;

#[windvane::reconciler(owns(Service))]
//~ `Pod` is not a kind of this operator's own
impl Reconciler for Unmarked {
    type Resource = Pod;
    //~ define it with `#[windvane::resource]`, or add `foreign`

    async fn reconcile(&self, _: &Pod, _: &Context<Self>) -> Result<Next> {
        Ok(Next::Done)
    }
}

fn main() {}
