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
        //~ `Shops` has not declared that it owns `Deployment`
        //~ add `owns(Deployment)` to the `#[windvane::…]` attribute of `Shops`
        let _ = cx.get::<Secret>("name");
        //~ `Shops` has not declared that it reads `Secret`
        //~ add `reads(Secret)`
        let _ = cx.withdraw::<Pod>("name");
        //~ `Shops` has not declared that it edits `Pod`
        //~ add `edits(Pod)`
        let _ = cx.delete(&pod);
        //~ `Shops` has not declared that it deletes `Pod`
        //~ add `owns(Pod)`, or `deletes(Pod)` for others' objects
        let _ = cx.evict(&pod);
        //~ `Shops` has not declared that it calls `Eviction` on `Pod`
        //~ add `calls(Pod: Eviction)`
        let _ = cx.using::<Library>();
        //~ `Shops` has not declared that it uses `Library`
        //~ add `uses(Library)`
        let _ = cx.client();
        //~ `Shops` has not declared the raw client
        //~ add `raw(group = "…", resources = ["…"], verbs = ["…"])`
        Ok(Next::Done)
    }
}

fn main() {}
