//! The roles, databases and schemas that a manifest asks for, as SQL. Nothing is ever dropped or revoked.

use std::collections::{BTreeMap, BTreeSet};

use postgres_api::{Postgresql, PreparedDatabase, PreparedSchema};
use postgres_protocol::escape::{escape_identifier as quote, escape_literal as literal};
use windvane::prelude::*;

use crate::{
    agent::protocol::{Login, Statement},
    objects::login_secret,
    wanted::Complaints,
};

pub const SUPERUSER: &str = "postgres";
pub const REPLICATOR: &str = "standby";

const FLAGS: [&str; 7] =
    ["BYPASSRLS", "CREATEDB", "CREATEROLE", "INHERIT", "LOGIN", "REPLICATION", "SUPERUSER"];
/// PostgreSQL would silently cut a longer one.
const MAX_NAME: usize = 63;
/// Each is a Secret.
const MAX_LOGINS: usize = 500;
const FOR_REWINDING: &str = "pg_ls_dir(text, boolean, boolean), pg_stat_file(text, boolean), \
                             pg_read_binary_file(text), pg_read_binary_file(text, bigint, bigint, boolean)";

#[derive(Default)]
pub struct Catalog {
    roles: BTreeMap<String, Role>,
    /// With their owners.
    databases: BTreeMap<String, String>,
    prepared: BTreeMap<String, PreparedDatabase>,
}

#[derive(Default)]
struct Role {
    flags: BTreeSet<String>,
    has_secret: bool,
    member_of: Option<String>,
    admin: Option<String>,
    schemas: Vec<String>,
}

/// The three roles of a prepared database or schema, whose names start with `stem`.
#[derive(Clone)]
struct Trio {
    stem: String,
    has_users: bool,
}

impl Trio {
    fn role(&self, which: &str) -> String {
        format!("{}_{which}", self.stem)
    }

    /// Those that create objects.
    fn owners(&self) -> impl Iterator<Item = String> + use<> {
        [Some(self.role("owner")), self.has_users.then(|| self.role("owner_user"))].into_iter().flatten()
    }

    fn roles(&self, admin: Option<String>, schemas: &[String]) -> Vec<(String, Role)> {
        let each = ["owner", "reader", "writer"].into_iter().flat_map(|which| {
            let admin = if which == "owner" { admin.clone() } else { Some(self.role("owner")) };
            let role = |has_secret: bool, member_of| Role {
                flags: [if has_secret { "LOGIN" } else { "NOLOGIN" }.to_owned()].into(),
                has_secret,
                member_of,
                admin: admin.clone(),
                schemas: schemas.to_vec(),
            };
            let user = self
                .has_users
                .then(|| (self.role(&format!("{which}_user")), role(true, Some(self.role(which)))));
            [(self.role(which), role(false, (which == "writer").then(|| self.role("reader"))))]
                .into_iter()
                .chain(user)
        });
        each.collect()
    }
}

fn schemas(name: &str, database: &PreparedDatabase) -> Vec<(String, Option<Trio>)> {
    let schemas = database.schemas.clone().filter(|schemas| !schemas.is_empty());
    let with_roles = |(schema, wish): (String, Option<PreparedSchema>)| {
        let PreparedSchema { default_roles, default_users } = wish.unwrap_or_default();
        let trio = Trio { stem: format!("{name}_{schema}"), has_users: default_users == Some(true) };
        (schema, (default_roles != Some(false)).then_some(trio))
    };
    schemas.unwrap_or([("data".to_owned(), None)].into()).into_iter().map(with_roles).collect()
}

fn trio(name: &str, database: &PreparedDatabase) -> Trio {
    Trio { stem: name.to_owned(), has_users: database.default_users == Some(true) }
}

impl Catalog {
    pub fn of(cluster: &Postgresql, unheeded: &mut Vec<String>, complaints: &mut Complaints) -> Self {
        let (spec, mut catalog) = (&cluster.spec, Self::default());
        for (name, flags) in spec.users.iter().flatten() {
            if [SUPERUSER, REPLICATOR].contains(&&**name) {
                unheeded.push(format!("users.{name}"));
            } else if let Some(role) = complaints.absorb(user(name, flags.as_deref().unwrap_or_default())) {
                catalog.roles.insert(name.clone(), role);
            }
        }
        let mut prepared = spec.prepared_databases.clone();
        if let Some(prepared) = prepared.as_mut().filter(|prepared| prepared.is_empty()) {
            prepared.insert(cluster.name_any().replace('-', "_"), None);
        }
        for (name, database) in prepared.into_iter().flatten() {
            complaints.absorb(catalog.prepare(name, database.unwrap_or_default()));
        }

        let mut secrets = BTreeMap::<String, Vec<String>>::new();
        for name in catalog.logins() {
            secrets.entry(login_secret(&cluster.name_any(), name)).or_default().push(name.to_owned());
        }
        for (at, (secret, names)) in
            secrets.into_iter().enumerate().filter(|(at, (_, names))| names.len() > 1 || *at >= MAX_LOGINS)
        {
            complaints.invalid(match at < MAX_LOGINS {
                true => {
                    format!("the users {} would share the Secret {secret}: rename one", names.join(" and "))
                }
                false => format!("there can be at most {MAX_LOGINS} users"),
            });
            catalog.roles.retain(|name, _| !names.contains(name));
        }

        for (name, owner) in spec.databases.iter().flatten() {
            if !catalog.roles.contains_key(owner) && owner != SUPERUSER {
                complaints.invalid(format_args!(
                    "the owner {owner:?} of the database {name:?} is not among the users"
                ));
            } else if complaints.absorb(check_name("database", name)).is_some() {
                catalog.databases.insert(name.clone(), owner.clone());
            }
        }
        catalog
    }

    /// The roles that have a Secret, besides the superuser and the replicator.
    pub fn logins(&self) -> impl Iterator<Item = &str> {
        self.roles.iter().filter(|(_, role)| role.has_secret).map(|(name, _)| &**name)
    }

    fn prepare(&mut self, name: String, database: PreparedDatabase) -> Result<()> {
        let (own, schemas) = (trio(&name, &database), schemas(&name, &database));
        let mut roles = own.roles(None, &Vec::from_iter(schemas.iter().map(|(schema, _)| schema.clone())));
        check_name("database", &name)?;
        for (schema, trio) in &schemas {
            check_name("schema", schema)?;
            roles.extend(
                trio.iter()
                    .flat_map(|trio| trio.roles(Some(own.role("owner")), std::slice::from_ref(schema))),
            );
        }
        for (role, Role { has_secret, .. }) in &roles {
            if *has_secret { check_login(role) } else { check_name("role", role) }?;
            if self.roles.contains_key(role) {
                return Err(Error::invalid(format_args!(
                    "the role {role} of the prepared database {name} is also a user, or another's"
                )));
            }
        }
        self.roles.extend(roles);
        self.prepared.insert(name, database);
        Ok(())
    }

    /// A role that `logins` lacks keeps the password that it has.
    pub fn statements(&self, logins: &BTreeMap<String, Login>) -> Vec<Statement> {
        let mut script = Script { statements: Vec::new(), database: "postgres".into(), about: String::new() };
        for (name, flags) in [(SUPERUSER, "LOGIN"), (REPLICATOR, "LOGIN REPLICATION")] {
            if let Some(login) = logins.get(name) {
                script.role(&login.name, flags, Some(login));
            }
        }
        if let Some(login) = logins.get(REPLICATOR) {
            script.add(format!("GRANT EXECUTE ON FUNCTION {FOR_REWINDING} TO {}", quote(&login.name)));
        }
        for (name, role) in &self.roles {
            script.role(
                name,
                &Vec::from_iter(role.flags.iter().map(String::as_str)).join(" "),
                logins.get(name),
            );
        }
        for (name, Role { member_of, admin, schemas, .. }) in &self.roles {
            let role = quote(name);
            script.about = format!("role {name}");
            member_of.iter().for_each(|group| script.add(format!("GRANT {} TO {role}", quote(group))));
            admin
                .iter()
                .for_each(|admin| script.add(format!("GRANT {role} TO {} WITH ADMIN OPTION", quote(admin))));
            if !schemas.is_empty() {
                let path = Vec::from_iter(schemas.iter().map(|schema| quote(schema))).join(", ");
                script.add(format!("ALTER ROLE {role} SET search_path TO \"$user\", {path}"));
            }
        }

        let prepared =
            self.prepared.iter().map(|(name, database)| (name, trio(name, database).role("owner")));
        let owners = BTreeMap::from_iter(
            prepared.chain(self.databases.iter().map(|(name, owner)| (name, owner.clone()))),
        );
        for (name, owner) in owners {
            let (database, exists) =
                (quote(name), format!("select from pg_database where datname = {}", literal(name)));
            script.about = format!("database {name}");
            script.add_unless(format!("CREATE DATABASE {database} OWNER {}", quote(&owner)), exists.clone());
            let is_owned = format!("{exists} and pg_get_userbyid(datdba) = {}", literal(&owner));
            script.add_unless(format!("ALTER DATABASE {database} OWNER TO {}", quote(&owner)), is_owned);
        }
        self.prepared.iter().for_each(|(name, database)| script.prepare(name, database));
        script.statements
    }
}

struct Script {
    statements: Vec<Statement>,
    database: String,
    about: String,
}

impl Script {
    fn add(&mut self, sql: String) {
        self.push(sql, None, None);
    }

    fn add_unless(&mut self, sql: String, query: String) {
        self.push(sql, Some(query), None);
    }

    fn push(&mut self, sql: String, unless: Option<String>, password: Option<String>) {
        let (about, database) = (self.about.clone(), self.database.clone());
        self.statements.push(Statement { about, database, sql, unless, password });
    }

    fn role(&mut self, name: &str, flags: &str, login: Option<&Login>) {
        self.about = format!("role {name}");
        self.add_unless(
            format!("CREATE ROLE {}", quote(name)),
            format!("select from pg_roles where rolname = {}", literal(name)),
        );
        let password = login.map(|login| login.password.clone());
        let sql = format!(
            "ALTER ROLE {} {flags}{}",
            quote(name),
            if password.is_some() { " PASSWORD " } else { "" }
        );
        self.push(sql, None, password);
    }

    fn prepare(&mut self, name: &str, database: &PreparedDatabase) {
        let own = trio(name, database);
        (self.database, self.about) = (name.to_owned(), format!("database {name}"));
        own.owners().for_each(|creator| self.privileges(&creator, None, &own));
        for (schema, trio) in schemas(name, database) {
            let (keeper, quoted) = (trio.as_ref().unwrap_or(&own), quote(&schema));
            self.about = format!("schema {schema} of database {name}");
            self.add(format!(
                "CREATE SCHEMA IF NOT EXISTS {quoted} AUTHORIZATION {}",
                quote(&keeper.role("owner"))
            ));
            keeper.owners().for_each(|creator| self.privileges(&creator, Some(&quoted), &own));
            if let Some(trio) = &trio {
                own.owners()
                    .chain(trio.owners())
                    .for_each(|creator| self.privileges(&creator, Some(&quoted), trio));
            }
        }
        for (extension, schema) in database.extensions.iter().flatten() {
            self.about = format!("extension {extension} of database {name}");
            self.add(format!("CREATE EXTENSION IF NOT EXISTS {} SCHEMA {}", quote(extension), quote(schema)));
            let is_misplaced = format!(
                "select from pg_extension e join pg_namespace n on n.oid = extnamespace where extname = {} and nspname <> {}",
                literal(extension),
                literal(schema)
            );
            let sql = format!("ALTER EXTENSION {} SET SCHEMA {}", quote(extension), quote(schema));
            self.add_unless(sql, format!("select where not exists({is_misplaced})"));
        }
    }

    /// Lets a trio's reader and writer use what `creator` makes, in a quoted schema or in any.
    fn privileges(&mut self, creator: &str, schema: Option<&str>, trio: &Trio) {
        let [reader, writer] = ["reader", "writer"].map(|which| quote(&trio.role(which)));
        let within = schema.map(|schema| format!(" IN SCHEMA {schema}")).unwrap_or_default();
        let default = |grant: String| {
            format!("ALTER DEFAULT PRIVILEGES FOR ROLE {}{within} GRANT {grant}", quote(creator))
        };
        let grants = [
            default(format!("SELECT ON TABLES TO {reader}")),
            default(format!("SELECT ON SEQUENCES TO {reader}")),
            default(format!("INSERT, UPDATE, DELETE ON TABLES TO {writer}")),
            default(format!("USAGE, UPDATE ON SEQUENCES TO {writer}")),
            default(format!("EXECUTE ON FUNCTIONS TO {reader}, {writer}")),
            default(format!("USAGE ON TYPES TO {reader}, {writer}")),
            match schema {
                Some(schema) => format!("GRANT USAGE ON SCHEMA {schema} TO {reader}, {writer}"),
                None => default(format!("USAGE ON SCHEMAS TO {reader}, {writer}")),
            },
        ];
        self.add(grants.join("; "));
    }
}

fn user(name: &str, typed: &[String]) -> Result<Role> {
    check_login(name)?;
    let mut flags = BTreeSet::from_iter(typed.iter().map(|flag| flag.trim().to_ascii_uppercase()));
    for flag in &flags {
        let why = match flag.strip_prefix("NO") {
            plain if !FLAGS.contains(&plain.unwrap_or(flag)) => {
                format!("is none of {}, with or without NO", FLAGS.join(", "))
            }
            Some(opposite) if flags.contains(opposite) => format!("contradicts {opposite}"),
            _ => continue,
        };
        return Err(Error::invalid(format_args!("the flag {flag} of the user {name} {why}")));
    }
    flags.extend((!flags.contains("NOLOGIN")).then(|| "LOGIN".to_owned()));
    Ok(Role { flags, has_secret: true, ..Role::default() })
}

fn check_login(name: &str) -> Result<()> {
    check_name("role", name)?;
    match name.replace('_', "-").split('.').all(names::is_dns_label) {
        true => Ok(()),
        false => Err(Error::invalid(format_args!(
            "the user {name:?} cannot name a Secret: use lower-case letters and digits, with `_`, `-` or `.` between them"
        ))),
    }
}

fn check_name(what: &str, name: &str) -> Result<()> {
    let is_reserved = match what {
        "database" => ["template0", "template1"].contains(&name),
        "role" => ["public", "none"].contains(&name) || name.starts_with("pg_"),
        _ => name.starts_with("pg_"),
    };
    let why = match () {
        () if is_reserved => "is PostgreSQL's own",
        () if name.len() > MAX_NAME => "is longer than 63 bytes",
        () if name.is_empty() || name.contains(char::is_control) => "is empty, or has a control character",
        () => return Ok(()),
    };
    Err(Error::invalid(format_args!("the {what} name {name:?} {why}")))
}
