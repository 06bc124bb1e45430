//! What a project's Rust says, and the one edit that `add` makes to it.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use syn::{
    Expr, ExprCall, File, ImplItemType, Item, ItemStruct, Lit, Meta, Token, Type, punctuated::Punctuated,
    spanned::Spanned, visit::Visit,
};

#[derive(Default)]
pub(super) struct Sources {
    pub kinds: Vec<OwnKind>,
    /// The names of the kinds that have a reconciler.
    pub reconciled: Vec<String>,
    root: Option<Root>,
}

pub(super) struct OwnKind {
    pub name: String,
    pub group: String,
    pub version: String,
    pub spec: SpecText,
    /// Such as `crate::api::order`.
    pub module: String,
}

/// What it takes to copy a spec.
pub(super) struct SpecText {
    pub name: String,
    pub fields: Vec<String>,
    /// The `use` lines of its file.
    pub imports: String,
    /// The struct with its attributes, on either side of the version.
    pub before_version: String,
    pub after_version: String,
}

/// The crate's root file, in which the operator is put together.
struct Root {
    path: PathBuf,
    text: String,
    /// Where a `mod` line can go, and where `Operator::new(…)` ends.
    modules_at: usize,
    calls_at: usize,
}

impl Sources {
    pub fn read(folder: &Path) -> Result<Self> {
        let mut sources = Self::default();
        sources.read_folder(folder, "crate")?;
        Ok(sources)
    }

    pub fn kind_names(&self) -> impl Iterator<Item = &str> {
        self.kinds.iter().map(|kind| &*kind.name)
    }

    pub fn kind(&self, name: &str) -> Option<&OwnKind> {
        self.kinds.iter().find(|kind| kind.name == name)
    }

    /// The root file with these modules declared, and this call made on the operator.
    pub fn register(&self, modules: &[String], call: &str) -> Result<(PathBuf, String)> {
        let root = self
            .root
            .as_ref()
            .context("neither src/main.rs nor src/lib.rs calls `Operator::new(…)`; nothing was changed")?;
        let newline = if root.text.contains("\r\n") { "\r\n" } else { "\n" };
        let lines: String = modules.iter().map(|module| format!("mod {module};{newline}")).collect();
        let mut insertions = [(root.modules_at, &*lines), (root.calls_at, call)];
        insertions.sort();
        let mut text = root.text.clone();
        insertions.iter().rev().for_each(|(at, addition)| text.insert_str(*at, addition));
        Ok((root.path.clone(), text))
    }

    fn read_folder(&mut self, folder: &Path, module: &str) -> Result<()> {
        let entries = fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()))?;
        let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
        paths.sort();
        for path in paths {
            let stem = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
            let is_root = module == "crate" && ["main", "lib"].contains(&&*stem);
            let inner =
                if is_root || stem == "mod" { module.to_owned() } else { format!("{module}::{stem}") };
            if path.is_dir() {
                self.read_folder(&path, &inner)?;
            } else if path.extension().is_some_and(|extension| extension == "rs") && !stem.starts_with('.') {
                self.read_file(&path, inner, is_root)
                    .with_context(|| format!("cannot read {}", path.display()))?;
            }
        }
        Ok(())
    }

    fn read_file(&mut self, path: &Path, module: String, is_root: bool) -> Result<()> {
        // syn skips a byte order mark, and counts positions from after it.
        let text = fs::read_to_string(path)?.trim_start_matches('\u{feff}').to_owned();
        let file: File = syn::parse_str(&text)
            .map_err(|error| anyhow::anyhow!("line {}: {error}", error.span().start().line))?;
        let uses = file.items.iter().filter(|item| matches!(item, Item::Use(_)));
        let imports = uses.map(|item| format!("{}\n", &text[item.span().byte_range()])).collect();
        let mut finder = Finder { sources: self, text: &text, imports, module, operator_ends_at: None };
        finder.visit_file(&file);
        if let Some(calls_at) = finder.operator_ends_at.filter(|_| is_root) {
            let first = file.items.iter().find(|item| matches!(item, Item::Mod(_))).or(file.items.first());
            let modules_at = first.map_or(0, |item| item.span().byte_range().start);
            self.root = Some(Root { path: path.to_owned(), text, modules_at, calls_at });
        }
        Ok(())
    }
}

struct Finder<'a> {
    sources: &'a mut Sources,
    text: &'a str,
    imports: String,
    module: String,
    operator_ends_at: Option<usize>,
}

impl Finder<'_> {
    fn own_kind(&self, item: &ItemStruct, arguments: &[Meta]) -> Option<OwnKind> {
        let literal = |name: &str| match &arguments
            .iter()
            .find(|meta| meta.path().is_ident(name))?
            .require_name_value()
            .ok()?
            .value
        {
            Expr::Lit(syn::ExprLit { lit: Lit::Str(text), .. }) => Some(text),
            _ => None,
        };
        let (spec, version) = (item.ident.to_string(), literal("version")?);
        let (whole, gap) = (item.span().byte_range(), version.span().byte_range());
        Some(OwnKind {
            name: literal("kind")
                .map(syn::LitStr::value)
                .or_else(|| spec.strip_suffix("Spec").map(str::to_owned))?,
            group: literal("group")?.value(),
            version: version.value(),
            module: self.module.clone(),
            spec: SpecText {
                name: spec,
                fields: item
                    .fields
                    .iter()
                    .filter_map(|field| Some(field.ident.as_ref()?.to_string()))
                    .collect(),
                imports: self.imports.clone(),
                before_version: self.text[whole.start..gap.start].to_owned(),
                after_version: self.text[gap.end..whole.end].to_owned(),
            },
        })
    }
}

impl Visit<'_> for Finder<'_> {
    fn visit_item_struct(&mut self, item: &ItemStruct) {
        let resources = item.attrs.iter().filter(|attribute| ends_with(attribute.path(), &["resource"]));
        for arguments in resources
            .flat_map(|attribute| attribute.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated))
        {
            self.sources.kinds.extend(self.own_kind(item, &Vec::from_iter(arguments)));
        }
    }

    fn visit_impl_item_type(&mut self, alias: &ImplItemType) {
        if let (true, Type::Path(kind)) = (alias.ident == "Resource", &alias.ty) {
            self.sources.reconciled.extend(kind.path.segments.last().map(|last| last.ident.to_string()));
        }
    }

    fn visit_expr_call(&mut self, call: &ExprCall) {
        if matches!(&*call.func, Expr::Path(function) if ends_with(&function.path, &["Operator", "new"])) {
            self.operator_ends_at.get_or_insert(call.span().byte_range().end);
        }
        syn::visit::visit_expr_call(self, call);
    }
}

fn ends_with(path: &syn::Path, names: &[&str]) -> bool {
    path.segments.len() >= names.len()
        && path.segments.iter().rev().zip(names.iter().rev()).all(|(segment, name)| segment.ident == name)
}
