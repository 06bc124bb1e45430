#[windvane::resource(group = "example.com", version = "v1")]
struct Shop {}

#[windvane::status]
struct ShopStatus {
    conditions: Vec<String>,
}

#[windvane::access(own(Secret))]
struct Library;

#[windvane::access(raw(group = ""))]
struct Vague;

fn main() {}
