//! Making images, from files on this machine too.

use std::{
    fs,
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, Subcommand, builder::TypedValueParser};
use copies_api::{
    DataContainer, DataImage, DataImageSpec, DataRevision, Engine, Live, Recorded, Scripts, Source, is_script,
};
use windvane::{Object, kube::ResourceExt, serde_json};

use super::{
    copy,
    listing::Output,
    session::{Session, spinner},
    tunnel,
};

/// As the CRD has it.
const MAX_MASK: u64 = 65536;

#[derive(Subcommand)]
pub(super) enum Command {
    /// Make an image, and wait until it is sealed
    Create(Box<Create>),
    /// List the images
    List(Output),
    /// Delete an image that no copy needs
    Delete { name: String },
}

#[derive(Args)]
pub(super) struct Create {
    name: String,
    /// The database system
    #[arg(long, value_parser = engine())]
    engine: Engine,
    /// A dump or a script on this machine, perhaps packed with gzip, or a folder of them. Default: it is empty
    #[arg(long, value_name = "PATH")]
    from: Option<PathBuf>,
    /// Dump the running PostgreSQL of this binding Secret
    #[arg(long, value_name = "SECRET", conflicts_with = "from")]
    live: Option<String>,
    /// The engine's version
    #[arg(long)]
    version: Option<String>,
    /// A container image to run instead of the official one
    #[arg(long, value_name = "IMAGE")]
    engine_image: Option<String>,
    /// The database that scripts run in, and that URLs name. Default: app
    #[arg(long)]
    database: Option<String>,
    /// Its pool. Default: default
    #[arg(long)]
    pool: Option<String>,
    #[command(flatten)]
    finish: Finish,
}

/// What any new image may have.
#[derive(Args)]
pub(super) struct Finish {
    /// A script that runs last. No trace of what it changes stays in the image
    #[arg(long, value_name = "FILE")]
    mask: Option<PathBuf>,
    /// Another name for it, which it takes from any older image
    #[arg(long = "tag", value_name = "TAG")]
    tags: Vec<String>,
    /// Another namespace that may make copies of it
    #[arg(long, value_name = "NAMESPACE")]
    share_with: Vec<String>,
    /// The most that its build may hold. Default: 100Gi
    #[arg(long, value_name = "SIZE")]
    build_space: Option<String>,
}

fn engine() -> impl TypedValueParser<Value = Engine> {
    let names = clap::builder::PossibleValuesParser::new(["postgresql", "mysql", "mongodb", "valkey"]);
    names.try_map(|name| serde_json::from_value(name.into()))
}

impl Command {
    pub async fn run(self, session: &Session) -> Result<()> {
        match self {
            Self::Create(create) => create.run(session).await,
            Self::List(output) => output.images(&session.list().await?),
            Self::Delete { name } => {
                // Deleting cannot be taken back, and no new copy is made of such an image.
                let id = Some(session.get::<DataImage>(&name).await?.record_id());
                let copies = session.list::<DataContainer>().await?;
                let of = |copy: &DataContainer| Some(copy.status.as_ref()?.image.as_ref()?.uid.clone());
                if let Some(copy) = copies.iter().find(|copy| of(copy) == id && !copy.is_deleted()) {
                    bail!("{} is a copy of {name}: delete that first", copy.name_any());
                }
                session.delete::<DataImage>(&name).await
            }
        }
    }
}

impl Create {
    async fn run(self, session: &Session) -> Result<()> {
        let Self { name, engine, from, live, version, engine_image, database, pool, finish } = self;
        let files = from.map(|path| files(&path).with_context(|| path.display().to_string())).transpose()?;
        let (upload, live) = (
            files.is_some().then_some(true),
            live.map(|binding_secret| Live { binding_secret, database: None }),
        );
        let source = Some(Source { upload, live, ..Source::default() }).filter(|it| *it != Source::default());
        let spec = DataImageSpec {
            engine: Some(engine),
            version,
            engine_image,
            database,
            pool,
            source,
            ..finish.spec()?
        };
        build(session, &name, spec, files).await
    }
}

impl Finish {
    fn spec(self) -> Result<DataImageSpec> {
        let mask =
            self.mask.map(|file| text(&file).with_context(|| file.display().to_string())).transpose()?;
        let some = |names: Vec<String>| Some(names).filter(|names| !names.is_empty());
        Ok(DataImageSpec {
            mask: mask.map(|script| Scripts { script: Some(script), config_map: None }),
            tags: some(self.tags),
            shared_with: some(self.share_with),
            build_space: self.build_space,
            ..DataImageSpec::default()
        })
    }
}

pub(super) async fn graduate(
    session: &Session,
    container: &str,
    name: &str,
    revision: Option<String>,
    finish: Finish,
) -> Result<()> {
    let spec = finish.spec()?;
    let revision = match revision {
        Some(given) => copy::full_name(session, container, given).await?,
        None => copy::save(session, container, None, Some(format!("for the image {name}"))).await?,
    };
    let of = session.get::<DataRevision>(&revision).await?.spec.container;
    ensure!(of == container, "{revision} is a revision of {of}, and not of {container}");
    let source = Some(Source { revision: Some(revision), ..Source::default() });
    build(session, name, DataImageSpec { source, ..spec }, None).await
}

async fn build(
    session: &Session,
    name: &str,
    spec: DataImageSpec,
    files: Option<Vec<PathBuf>>,
) -> Result<()> {
    let (image, bar) = (session.create(&DataImage::new(name, spec)).await?, spinner());
    let built = tokio::select! {
        built = session.see_through(&image, &bar) => built?,
        Err(error) = tunnel::upload(session, name, files.as_deref().unwrap_or_default(), &bar), if files.is_some() => {
            session.discard::<DataImage>(name).await?;
            return Err(error);
        }
    };
    bar.finish_and_clear();
    eprintln!(
        "{name} is sealed, with {}",
        built.status.and_then(|status| status.fields.size).unwrap_or_default()
    );
    Ok(())
}

/// The file, or the scripts in the folder.
fn files(path: &Path) -> Result<Vec<PathBuf>> {
    let mut files = vec![path.to_owned()];
    if fs::metadata(path)?.is_dir() {
        files = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<Result<_>>()?;
    }
    files.retain(|file| is_script(&file.file_name().unwrap_or_default().to_string_lossy()));
    files.sort();
    ensure!(!files.is_empty(), "it has no script or dump; hidden files and *.md do not count");
    if let Some(other) = files.iter().find(|file| !file.is_file()) {
        bail!("{} is not a plain file, and would be left out", other.display());
    }
    Ok(files)
}

fn text(file: &Path) -> Result<String> {
    let mut text = String::new();
    let mut decoder = encoding_rs_io::DecodeReaderBytesBuilder::new();
    decoder
        .utf8_passthru(true)
        .strip_bom(true)
        .build(fs::File::open(file)?)
        .take(MAX_MASK + 1)
        .read_to_string(&mut text)?;
    ensure!(
        text.len() as u64 <= MAX_MASK,
        "a mask has at most 64 KiB here: a DataImage takes a ConfigMap of longer ones"
    );
    Ok(text)
}
