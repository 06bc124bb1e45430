use windvane::prelude::*;

#[windvane::resource(group = "example.com", version = "v1")]
struct ShopSpec {}

#[windvane::access(owns(Secret))]
struct Library;

struct Shops;

#[windvane::reconciler(reads(Pod))]
impl Reconciler for Shops {
    type Resource = Shop;

    async fn reconcile(&self, _: &Shop, cx: &Context<Self>) -> Result<Next> {
        let pod = Pod::default();
        let _ = cx.apply(Deployment::default());
        let _ = cx.get::<Secret>("name");
        let _ = cx.withdraw::<Pod>("name");
        let _ = cx.delete(&pod);
        let _ = cx.evict(&pod);
        let _ = cx.using::<Library>();
        let _ = cx.client();
        Ok(Next::Done)
    }
}

fn main() {}
