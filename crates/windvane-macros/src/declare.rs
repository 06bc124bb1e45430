//! `#[reconciler]`, `#[task]` and `#[access]`.

use std::collections::BTreeMap;

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote};
use syn::{
    Error, ExprArray, Generics, Ident, ImplItem, ItemImpl, ItemStruct, LitStr, Result, Token, Type,
    parenthesized,
    parse::{Parse, ParseStream},
    token::Paren,
};

#[derive(Default)]
pub(crate) struct Declarations {
    foreign: Option<Span>,
    /// The marker traits to implement, by their text, since two declarations may imply the same one.
    markers: BTreeMap<String, TokenStream>,
    /// Statements that fill in `access`.
    grants: Vec<TokenStream>,
}

impl Parse for Declarations {
    fn parse(input: ParseStream) -> Result<Self> {
        let mut declarations = Self::default();
        each(input, |input| declarations.argument(input))?;
        Ok(declarations)
    }
}

impl Declarations {
    fn argument(&mut self, input: ParseStream) -> Result<()> {
        let name: Ident = input.parse()?;
        let parse: fn(&mut Self, ParseStream) -> Result<()> = match &*name.to_string() {
            "foreign" => {
                self.foreign = Some(name.span());
                return Ok(());
            }
            "owns" => |this, list| each(list, |entry| this.kind(entry, quote!(Owns), &[quote!(Deletes)])),
            "reads" => |this, list| each(list, |entry| this.kind(entry, quote!(Reads), &[])),
            "edits" => |this, list| each(list, |entry| this.kind(entry, quote!(Edits), &[])),
            "deletes" => |this, list| each(list, |entry| this.kind(entry, quote!(Deletes), &[])),
            "calls" => |this, list| each(list, |entry| this.call(entry)),
            "uses" => |this, list| each(list, |entry| this.library(entry)),
            "raw" => Self::raw,
            _ => {
                let known =
                    "expected `owns`, `reads`, `edits`, `deletes`, `calls`, `uses`, `raw` or `foreign`";
                return Err(Error::new_spanned(name, known));
            }
        };
        let list;
        parenthesized!(list in input);
        parse(self, &list)
    }

    /// `Kind`, `optional(Kind)` or `any("group")`. A role is both a trait and a variant of `Role`.
    fn kind(&mut self, input: ParseStream, role: TokenStream, implied: &[TokenStream]) -> Result<()> {
        let variant = quote!(::windvane::access::Role::#role);
        let (kind, grant) = if input.peek2(Paren) {
            let (wrapper, inner): (Ident, _);
            wrapper = input.parse()?;
            parenthesized!(inner in input);
            if wrapper == "optional" {
                let kind: Type = inner.parse()?;
                (kind.to_token_stream(), quote!(access.kind::<#kind>(#variant, true)))
            } else if wrapper == "any" {
                let group: LitStr = inner.parse()?;
                (quote!(::windvane::kube::core::DynamicObject), quote!(access.group(#variant, #group)))
            } else {
                return Err(Error::new_spanned(
                    wrapper,
                    "expected a kind, `optional(Kind)` or `any(\"group\")`",
                ));
            }
        } else {
            let kind: Type = input.parse()?;
            (kind.to_token_stream(), quote!(access.kind::<#kind>(#variant, false)))
        };
        self.grants.push(grant);
        for marker in [&role, &quote!(Reads)].into_iter().chain(implied) {
            self.mark(quote!(#marker<#kind>));
        }
        Ok(())
    }

    fn call(&mut self, input: ParseStream) -> Result<()> {
        let (kind, _, subresource) =
            (input.parse::<Type>()?, input.parse::<Token![:]>()?, input.parse::<Type>()?);
        self.grants.push(quote!(access.subresource::<#kind, #subresource>()));
        self.mark(quote!(Calls<#kind, #subresource>));
        Ok(())
    }

    fn library(&mut self, input: ParseStream) -> Result<()> {
        let library: Type = input.parse()?;
        self.grants.push(quote!(<#library as ::windvane::access::Declared>::declare(access)));
        self.mark(quote!(Uses<#library>));
        Ok(())
    }

    fn raw(&mut self, input: ParseStream) -> Result<()> {
        const FORM: &str = "write `raw(group = \"…\", resources = [\"…\"], verbs = [\"…\"])`";
        let (mut group, mut resources, mut verbs, mut namespaced) = (None, None, None, true);
        each(input, |input| {
            let name: Ident = input.parse()?;
            if name == "cluster_scoped" {
                namespaced = false;
                return Ok(());
            }
            input.parse::<Token![=]>()?;
            match &*name.to_string() {
                "group" => group = Some(input.parse::<LitStr>()?),
                "resources" => resources = Some(input.parse::<ExprArray>()?),
                "verbs" => verbs = Some(input.parse::<ExprArray>()?),
                _ => return Err(Error::new_spanned(name, FORM)),
            }
            Ok(())
        })?;
        let (Some(group), Some(resources), Some(verbs)) = (group, resources, verbs) else {
            return Err(input.error(FORM));
        };
        self.grants.push(quote!(access.raw(#group, &#resources, &#verbs, #namespaced)));
        self.mark(quote!(UsesRawClient));
        Ok(())
    }

    fn mark(&mut self, marker: TokenStream) {
        self.markers.insert(marker.to_string(), marker);
    }

    fn expand(&self, on: &impl ToTokens, generics: &Generics) -> TokenStream {
        let (parameters, _, bounds) = generics.split_for_impl();
        let (markers, grants) = (self.markers.values(), &self.grants);
        quote! {
            #(impl #parameters ::windvane::access::#markers for #on #bounds {})*

            impl #parameters ::windvane::access::Declared for #on #bounds {
                fn declare(access: &mut ::windvane::access::Access) {
                    #(#grants;)*
                }
            }
        }
    }

    fn expand_plain(
        &self,
        item: &impl ToTokens,
        on: &impl ToTokens,
        generics: &Generics,
    ) -> Result<TokenStream> {
        let declared = self.expand(on, generics);
        match self.foreign {
            Some(span) => Err(Error::new(span, "`foreign` is for a reconciler")),
            None => Ok(quote!(#item #declared)),
        }
    }
}

/// Parses entries with commas between, to the end of the input.
fn each(input: ParseStream, mut entry: impl FnMut(ParseStream) -> Result<()>) -> Result<()> {
    while !input.is_empty() {
        entry(input)?;
        if !input.is_empty() {
            input.parse::<Token![,]>()?;
        }
    }
    Ok(())
}

pub(crate) fn reconciler(declarations: Declarations, item: ItemImpl) -> Result<TokenStream> {
    let on = &item.self_ty;
    let resource = item.items.iter().find_map(|item| match item {
        ImplItem::Type(alias) if alias.ident == "Resource" => Some(&alias.ty),
        _ => None,
    });
    let resource =
        resource.ok_or_else(|| Error::new_spanned(on, "a reconciler needs `type Resource = …;`"))?;
    let has_cleanup =
        item.items.iter().any(|item| matches!(item, ImplItem::Fn(method) if method.sig.ident == "cleanup"));

    let (parameters, _, bounds) = item.generics.split_for_impl();
    let is_own = declarations.foreign.is_none();
    let constructor = if is_own { quote!(own) } else { quote!(foreign) };
    let writes_status = is_own.then(|| {
        quote! {
            impl #parameters ::windvane::WritesStatus for #on #bounds {
                type Status = <#resource as ::windvane::Managed>::Status;
                const BY_MACRO: () = ();
            }
        }
    });
    let declared = declarations.expand(on, &item.generics);
    Ok(quote! {
        #item
        #declared
        #writes_status

        impl #parameters ::windvane::__private::Outlined for #on #bounds {
            fn outline() -> ::windvane::__private::Outline {
                ::windvane::__private::Outline::#constructor::<Self, #resource>(#has_cleanup)
            }
        }
    })
}

pub(crate) fn task(declarations: Declarations, item: ItemImpl) -> Result<TokenStream> {
    declarations.expand_plain(&item, &item.self_ty, &item.generics)
}

pub(crate) fn access(declarations: Declarations, item: ItemStruct) -> Result<TokenStream> {
    let (name, (_, arguments, _)) = (&item.ident, item.generics.split_for_impl());
    declarations.expand_plain(&item, &quote!(#name #arguments), &item.generics)
}
