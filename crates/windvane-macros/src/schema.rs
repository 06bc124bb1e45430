//! `#[resource]`, `#[schema]` and `#[status]`.

use proc_macro2::TokenStream;
use quote::{ToTokens, format_ident, quote};
use syn::{
    Attribute, Data, DeriveInput, Error, Expr, ExprLit, Field, Ident, Lit, LitStr, Meta, Result, Token, Type,
    parse::{Nothing, Parse, ParseStream},
    parse_quote,
    punctuated::Punctuated,
};

pub(crate) struct Arguments(Punctuated<Meta, Token![,]>);

impl Parse for Arguments {
    fn parse(input: ParseStream) -> Result<Self> {
        Punctuated::parse_terminated(input).map(Self)
    }
}

pub(crate) fn part(_: Nothing, item: DeriveInput) -> Result<TokenStream> {
    derive(item, TokenStream::new())
}

pub(crate) fn status(_: Nothing, item: DeriveInput) -> Result<TokenStream> {
    // The last is for whatever a later release must add, so that it takes no name from an author.
    const RESERVED: [&str; 4] = ["conditions", "observed_generation", "ran_once", "windvane"];
    let Data::Struct(data) = &item.data else {
        return Err(Error::new_spanned(item.ident, "a status must be a struct"));
    };
    for field in &data.fields {
        if let Some(name) =
            field.ident.as_ref().filter(|name| RESERVED.iter().any(|reserved| name == reserved))
        {
            return Err(Error::new_spanned(
                name,
                "the SDK keeps this field of every status itself; remove it",
            ));
        }
        if let Some(default) = field.attrs.iter().find(|attribute| attribute.path().is_ident("default")) {
            return Err(Error::new_spanned(default, "a status field starts as its type's `Default`"));
        }
    }
    derive(item, quote!(#[derive(Default)] #[serde(default)]))
}

pub(crate) fn resource(arguments: Arguments, item: DeriveInput) -> Result<TokenStream> {
    let spec = item.ident.clone();
    let mut kind = spec.to_string().strip_suffix("Spec").filter(|kind| !kind.is_empty()).map(str::to_owned);
    let mut fields: Type = parse_quote!(::windvane::NoFields);
    let (mut namespaced, mut kube, mut rules) = (true, Vec::new(), Vec::new());
    let (mut open_to, mut root) = (Vec::new(), None);
    for argument in arguments.0 {
        match &*argument.path().to_token_stream().to_string() {
            "cluster_scoped" => namespaced = false,
            "kind" => kind = Some(value::<LitStr>(&argument)?.value()),
            "root" => root = Some(value::<LitStr>(&argument)?),
            "status" => fields = value(&argument)?,
            "open_to" => open_to.extend(argument.require_list()?.parse_args_with(roles)?),
            "rule" => rules.push(argument.require_list()?.parse_args::<Rule>()?),
            "column" => kube.push(argument.require_list()?.parse_args_with(column)?),
            "scale" => kube.push(argument.require_list()?.parse_args_with(scale)?),
            _ => kube.push(argument.into_token_stream()),
        }
    }
    let kind = kind
        .ok_or_else(|| Error::new_spanned(&spec, "name this struct `<Kind>Spec`, or add `kind = \"…\"`"))?;
    kube.extend(root.as_ref().map(|root| quote!(root = #root)));
    let root: Ident = root.unwrap_or_else(|| LitStr::new(&kind, spec.span())).parse()?;
    kube.extend(namespaced.then(|| quote!(namespaced)));
    let status = quote!(::windvane::Status<#fields>).to_string();
    let about = doc_text(&item.attrs).unwrap_or_else(|| format!("A {kind}."));

    let spec_item = derive(
        item,
        quote! {
            #[derive(::windvane::kube::CustomResource)]
            #[kube(
                #(#kube,)*
                kind = #kind, status = #status, doc = #about, schema = "manual", derive = "PartialEq",
                printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
                printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
                printcolumn(name = "Message", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].message", priority = 1),
                printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
                crates(
                    kube = "::windvane::kube", kube_core = "::windvane::kube::core", k8s_openapi = "::windvane::k8s_openapi",
                    schemars = "::windvane::schemars", serde = "::windvane::serde", serde_json = "::windvane::serde_json",
                ),
            )]
        },
    )?;
    Ok(quote! {
        #spec_item

        impl ::windvane::Spec for #spec {
            type Kind = #root;
            const BY_MACRO: () = ();
        }

        impl ::windvane::Managed for #root {
            type Status = #fields;

            const OPEN_TO: &'static [&'static str] = &[#(#open_to),*];

            fn reported(&self) -> ::std::option::Option<&::windvane::Status<#fields>> {
                self.status.as_ref()
            }
        }

        impl ::windvane::schemars::JsonSchema for #root {
            fn schema_name() -> ::std::borrow::Cow<'static, str> {
                #kind.into()
            }

            fn json_schema(generator: &mut ::windvane::schemars::SchemaGenerator) -> ::windvane::schemars::Schema {
                let mut root = ::windvane::__private::root_schema::<#spec, ::windvane::Status<#fields>>(generator, #about);
                let schema = &mut root;
                #(#rules;)*
                root
            }
        }
    })
}

/// Adds the derives, and turns `#[rule]` and `#[default]` into what serde and schemars understand.
fn derive(mut item: DeriveInput, more: TokenStream) -> Result<TokenStream> {
    translate_rules(&mut item.attrs)?;
    let has_defaults = has_serde_option(&item.attrs, "default");
    let (fields, rename): (Vec<&mut Field>, &str) = match &mut item.data {
        Data::Struct(data) => (data.fields.iter_mut().collect(), "rename_all"),
        Data::Enum(data) => {
            (data.variants.iter_mut().flat_map(|variant| &mut variant.fields).collect(), "rename_all_fields")
        }
        Data::Union(_) => return Err(Error::new_spanned(item.ident, "a union has no schema")),
    };
    let mut defaults = Vec::new();
    for (at, field) in fields.into_iter().enumerate() {
        translate_rules(&mut field.attrs)?;
        let function = format_ident!("__windvane_default_{at}");
        let path = format!("{}::{function}", item.ident);
        for attribute in field.attrs.iter_mut().filter(|attribute| attribute.path().is_ident("default")) {
            let (value, ty) = (attribute.parse_args::<Expr>()?, &field.ty);
            let convert =
                matches!(value, Expr::Lit(ExprLit { lit: Lit::Str(_), .. })).then(|| quote!(.into()));
            defaults.push(quote!(fn #function() -> #ty { #value #convert }));
            *attribute = parse_quote!(#[serde(default = #path)]);
        }
        // As Kubernetes' own types do. A server-side apply refuses a null for an enum.
        if !has_defaults && is_plain_option(field) {
            field.attrs.push(parse_quote!(#[serde(skip_serializing_if = "Option::is_none")]));
        }
    }
    let rename = (!has_serde_option(&item.attrs, rename)).then(|| format_ident!("{rename}")).into_iter();
    let name = &item.ident;
    let defaults = (!defaults.is_empty()).then(|| quote!(impl #name { #(#defaults)* }));
    Ok(quote! {
        #[derive(Clone, Debug, PartialEq)]
        #[derive(::windvane::serde::Serialize, ::windvane::serde::Deserialize, ::windvane::schemars::JsonSchema)]
        #[serde(crate = "::windvane::serde" #(, #rename = "camelCase")*)]
        #[schemars(crate = "::windvane::schemars")]
        #more
        #item
        #defaults
    })
}

/// Whether leaving it out reads back as `None`, and its author has said nothing else of that.
fn is_plain_option(field: &Field) -> bool {
    const SAID: [&str; 6] =
        ["flatten", "skip", "skip_serializing", "skip_serializing_if", "with", "deserialize_with"];
    let is_option = matches!(&field.ty, Type::Path(ty) if ty.path.segments.last().is_some_and(|last| last.ident == "Option"));
    is_option
        && field.ident.is_some()
        && !SAID.iter().any(|name| has_serde_option(&field.attrs, name))
        && !serde_options(&field.attrs)
            .any(|option| matches!(option, Meta::NameValue(it) if it.path.is_ident("default")))
}

fn has_serde_option(attributes: &[Attribute], name: &str) -> bool {
    serde_options(attributes).any(|option| option.path().is_ident(name))
}

fn serde_options(attributes: &[Attribute]) -> impl Iterator<Item = Meta> {
    let serde = attributes.iter().filter(|attribute| attribute.path().is_ident("serde"));
    serde.filter_map(|attribute| attribute.parse_args::<Arguments>().ok()).flat_map(|options| options.0)
}

fn translate_rules(attributes: &mut [Attribute]) -> Result<()> {
    for attribute in attributes.iter_mut().filter(|attribute| attribute.path().is_ident("rule")) {
        let rule: Rule = attribute.parse_args()?;
        *attribute = parse_quote!(#[schemars(transform = |schema: &mut ::windvane::schemars::Schema| #rule)]);
    }
    Ok(())
}

/// `"expression", "message"`. As tokens, a call that adds it to `schema`.
struct Rule(LitStr, LitStr);

impl Parse for Rule {
    fn parse(input: ParseStream) -> Result<Self> {
        match &strings(input)?[..] {
            [rule, message] => Ok(Self(rule.clone(), message.clone())),
            _ => Err(input.error("write `rule(\"CEL expression\", \"message for when it is false\")`")),
        }
    }
}

impl ToTokens for Rule {
    fn to_tokens(&self, tokens: &mut TokenStream) {
        let Self(rule, message) = self;
        tokens.extend(quote!(::windvane::__private::add_rule(schema, #rule, #message)));
    }
}

fn column(input: ParseStream) -> Result<TokenStream> {
    let (name, _, type_, _, path) = (
        input.parse::<LitStr>()?,
        input.parse::<Token![,]>()?,
        input.parse::<Ident>()?,
        input.parse::<Token![,]>()?,
        input.parse::<LitStr>()?,
    );
    if !["string", "integer", "number", "boolean", "date"].iter().any(|known| type_ == known) {
        return Err(Error::new_spanned(
            type_,
            "a column is a `string`, `integer`, `number`, `boolean` or `date`",
        ));
    }
    let type_ = type_.to_string();
    Ok(quote!(printcolumn(name = #name, type_ = #type_, json_path = #path)))
}

fn roles(input: ParseStream) -> Result<Vec<String>> {
    let check = |role: Ident| match role == "view" || role == "edit" {
        true => Ok(role.to_string()),
        false => Err(Error::new_spanned(role, "a kind can be open to `view` and to `edit`")),
    };
    Punctuated::<Ident, Token![,]>::parse_terminated(input)?.into_iter().map(check).collect()
}

fn scale(input: ParseStream) -> Result<TokenStream> {
    match &strings(input)?[..] {
        [spec, status, selector @ ..] if selector.len() <= 1 => Ok(
            quote!(scale(spec_replicas_path = #spec, status_replicas_path = #status #(, label_selector_path = #selector)*)),
        ),
        _ => Err(input.error(
            "write `scale(\".spec.…\", \".status.…\")`, with the selector's path as a third if it has one",
        )),
    }
}

fn strings(input: ParseStream) -> Result<Vec<LitStr>> {
    Ok(Punctuated::<LitStr, Token![,]>::parse_terminated(input)?.into_iter().collect())
}

fn value<T: Parse>(argument: &Meta) -> Result<T> {
    syn::parse2(argument.require_name_value()?.value.to_token_stream())
}

fn doc_text(attributes: &[Attribute]) -> Option<String> {
    let docs = attributes.iter().filter(|attribute| attribute.path().is_ident("doc"));
    let lines: Vec<String> =
        docs.filter_map(|doc| Some(value::<LitStr>(&doc.meta).ok()?.value().trim().to_owned())).collect();
    (!lines.is_empty()).then(|| lines.join("\n"))
}
