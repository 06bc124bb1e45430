//! Connection settings as libpq reads them: a URL first, and `PG*` variables for what it leaves out.

use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;
use tokio_postgres::Config;
use tokio_postgres_rustls::MakeRustlsConnect;
use windvane::{Error, Result};

use crate::tls;

pub(crate) struct Connection {
    pub config: Config,
    pub tls: MakeRustlsConnect,
}

/// By libpq's keywords.
pub(crate) type Parameters = BTreeMap<String, String>;

const VARIABLES: [(&str, &str); 16] = [
    ("PGHOST", "host"),
    ("PGHOSTADDR", "hostaddr"),
    ("PGPORT", "port"),
    ("PGDATABASE", "dbname"),
    ("PGUSER", "user"),
    ("PGPASSWORD", "password"),
    ("PGOPTIONS", "options"),
    ("PGAPPNAME", "application_name"),
    ("PGCONNECT_TIMEOUT", "connect_timeout"),
    ("PGTARGETSESSIONATTRS", "target_session_attrs"),
    ("PGCHANNELBINDING", "channel_binding"),
    ("PGSSLNEGOTIATION", "sslnegotiation"),
    ("PGSSLMODE", "sslmode"),
    ("PGSSLROOTCERT", "sslrootcert"),
    ("PGSSLCERT", "sslcert"),
    ("PGSSLKEY", "sslkey"),
];

pub(crate) fn read(url: Option<&str>, variable: impl Fn(&str) -> Option<String>) -> Result<Connection> {
    let mut parameters = parameters(url, variable)?;
    let (mode, tls) = tls::take_from(&mut parameters)?;
    let quote = |(keyword, value): (&String, &String)| {
        format!("{keyword}='{}' ", value.replace('\\', r"\\").replace('\'', r"\'"))
    };
    let mut config: Config = parameters.iter().map(quote).collect::<String>().parse()?;
    config.ssl_mode(mode);
    Ok(Connection { config, tls })
}

fn parameters(url: Option<&str>, variable: impl Fn(&str) -> Option<String>) -> Result<Parameters> {
    let mut parameters = Parameters::from([("application_name".to_owned(), "postgres-writer".to_owned())]);
    let from_variables =
        VARIABLES.iter().filter_map(|(name, keyword)| Some((keyword.to_string(), variable(name)?)));
    // A Secret made with `echo` ends in a newline.
    let from_url = url.map(str::trim).filter(|url| !url.is_empty()).map(parse_url).transpose()?;
    parameters
        .extend(from_variables.chain(from_url.into_iter().flatten()).filter(|(_, value)| !value.is_empty()));
    if !parameters.contains_key("host") && !parameters.contains_key("hostaddr") {
        return Err(Error::invalid(
            "no database is named: set DATABASE_URL, or PGHOST and the other PG* variables",
        ));
    }
    Ok(parameters)
}

/// `postgres://user:password@host:port,host:port/database?keyword=value`, of which any part may be
/// absent. The URL holds a password, so no error quotes it.
fn parse_url(url: &str) -> Result<Vec<(String, String)>> {
    let invalid = |why: &str| Error::invalid(format_args!("DATABASE_URL {why}"));
    let rest = url.strip_prefix("postgres://").or_else(|| url.strip_prefix("postgresql://"));
    let rest = rest.ok_or_else(|| invalid("must start with postgres:// or postgresql://"))?;
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (authority, database) = rest.split_once('/').unwrap_or((rest, ""));
    let (login, servers) = authority.rsplit_once('@').unwrap_or(("", authority));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));

    let (mut hosts, mut ports) = (Vec::new(), Vec::new());
    for server in servers.split(',') {
        let (host, port) = server.rsplit_once(':').filter(|_| !server.ends_with(']')).unwrap_or((server, ""));
        if !port.is_empty() && port.parse::<u16>().is_err() || database.contains('@') {
            return Err(invalid(
                "has no valid host and port; write `/` and `?` in a password as %2F and %3F",
            ));
        }
        hosts.push(host.trim_matches(['[', ']']));
        ports.push(port);
    }
    let (hosts, ports) = (hosts.join(","), ports.join(","));
    let mut parts = vec![("user", user), ("password", password), ("host", &hosts), ("dbname", database)];
    parts.extend(ports.contains(|c| c != ',').then_some(("port", &*ports)));
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        let is_keyword =
            |(keyword, _): &(&str, &str)| keyword.chars().all(|c| c.is_ascii_lowercase() || c == '_');
        parts.push(
            pair.split_once('=')
                .filter(is_keyword)
                .ok_or_else(|| invalid("has a query that is not keyword=value"))?,
        );
    }
    let decode = |(keyword, value): (&str, &str)| match percent_decode_str(value).decode_utf8() {
        Ok(value) => Ok((keyword.to_owned(), value.into_owned())),
        Err(_) => Err(invalid("has a %-escape that is not UTF-8")),
    };
    parts.into_iter().map(decode).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn variables(name: &str) -> Option<String> {
        let known = [
            ("PGHOST", "env-host"),
            ("PGPORT", "6000"),
            ("PGUSER", "env-user"),
            ("PGPASSWORD", r"it's \ odd"),
        ];
        known.iter().find(|(known, _)| *known == name).map(|(_, value)| value.to_string())
    }

    #[test]
    fn the_url_wins_and_variables_fill_its_gaps() {
        let config =
            read(Some("postgresql://a%40b@[::1]/shop?options=-c%20x%3D1\n"), variables).unwrap().config;
        assert_eq!(config.get_hosts(), [tokio_postgres::config::Host::Tcp("::1".into())]);
        assert_eq!(
            (config.get_user(), config.get_dbname(), config.get_ports()),
            (Some("a@b"), Some("shop"), &[6000][..])
        );
        assert_eq!(
            (config.get_password(), config.get_options()),
            (Some(&br"it's \ odd"[..]), Some("-c x=1"))
        );
    }

    #[test]
    fn several_hosts_keep_their_own_ports() {
        let config = read(Some("postgres://one:1,two,three:3/db"), |_| None).unwrap().config;
        assert_eq!((config.get_hosts().len(), config.get_ports()), (3, &[1, 5432, 3][..]));
    }

    #[test]
    fn a_bad_url_is_explained_and_never_quoted() {
        for (url, cause) in [
            ("mysql://u:hunter2@h/db", "must start with postgres://"),
            ("postgres://u:hunter2/x@h/db", "%2F"),
            ("postgres://u:hunter2@h/db?sslmode=sometimes", "sslmode"),
            ("postgres://u:hunter2@h/db?colour=blue", "colour"),
            ("postgres://u:hunter2@h/db?sslmode=verify-ca", "sslrootcert"),
            ("postgres://u:hunter2@h/db?sslrootcert=/absent.crt", "/absent.crt"),
            ("postgres://u:hunter2@/db", "PGHOST"),
        ] {
            let error = read(Some(url), |_| None).err().unwrap().to_string();
            assert!(error.contains(cause) && !error.contains("hunter2"), "{url}: {error}");
        }
    }
}
