#[windvane::resource(group = "example.com", version = "v1")]
struct Shop {}
//~ name this struct `<Kind>Spec`, or add `kind = "…"`

#[windvane::status]
struct ShopStatus {
    conditions: Vec<String>,
    //~ the SDK keeps this field of every status itself; remove it
}

#[windvane::access(own(Secret))]
//~ expected `owns`, `reads`, `edits`, `deletes`, `calls`, `uses`, `raw` or `foreign`
struct Library;

#[windvane::access(raw(group = ""))]
//~ write `raw(group = "…", resources = ["…"], verbs = ["…"])`
struct Vague;

fn main() {}
