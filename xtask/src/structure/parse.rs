//! Reads a crate's files into a [`ModuleTree`].

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use proc_macro2::{Ident, TokenStream, TokenTree};
use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};
use syn::{Attribute, Expr, ExprLit, Item, ItemMod, Lit, Meta, Token, UseTree, Visibility};

use super::tree::{Module, ModuleId, ModuleTree, ROOT, TypeDefinition};

/// Files are named from `base`.
pub fn read_crate(base: &Path, root: &Path) -> Result<ModuleTree> {
    let mut parser = CrateParser { base, tree: ModuleTree::default(), at: ParserPosition::default(), error: None };
    parser.tree.modules.push(Module::default());
    parser.at.module = ROOT;
    parser.read_file(root, folder_of(root))?;
    parser.error.map_or(Ok(parser.tree), Err)
}

struct CrateParser<'a> {
    base: &'a Path,
    tree: ModuleTree,
    at: ParserPosition,
    /// The first file that could not be read. A visitor's methods cannot return it.
    error: Option<anyhow::Error>,
}

#[derive(Clone, Default)]
struct ParserPosition {
    module: ModuleId,
    file: String,
    /// Where the files of `mod` lines lie.
    folder: PathBuf,
    /// See [`TypeDefinition::scope`].
    scope: String,
    is_in_block: bool,
    is_test_only: bool,
}

impl CrateParser<'_> {
    fn module(&mut self) -> &mut Module {
        &mut self.tree.modules[self.at.module]
    }

    fn read_file(&mut self, path: &Path, folder: PathBuf) -> Result<()> {
        let context = || format!("cannot read {}", path.display());
        let syntax = syn::parse_file(&fs::read_to_string(path).with_context(context)?).with_context(context)?;
        let path = path.canonicalize()?;
        self.at.file = path.strip_prefix(self.base).unwrap_or(&path).display().to_string();
        self.at.folder = folder;
        if self.module().file.is_empty() {
            self.module().file = self.at.file.clone();
        }
        self.at.scope = self.module().file.clone();
        self.visit_file(&syntax);
        Ok(())
    }

    /// Alternatives under `cfg` are read into one module.
    fn read_module(&mut self, item: &ItemMod) -> Result<()> {
        let name = item.ident.to_string();
        let parent = self.at.module;
        let next = self.tree.modules.len();
        self.at.module = *self.module().children.entry(name.clone()).or_insert(next);
        if self.at.module == next {
            self.tree.modules.push(Module { parent: Some(parent), ..Module::default() });
        }
        let folder = self.at.folder.join(&name);
        if let Some((_, items)) = &item.content {
            self.module().file = self.at.file.clone();
            self.at.folder = folder;
            self.at.scope += &format!("::{name}");
            for item in items {
                self.visit_item(item);
            }
            return Ok(());
        }

        let beside = folder_of(&self.base.join(&self.at.file));
        match item.attrs.iter().find_map(|attribute| path_in(&attribute.meta)) {
            Some(path) => self.read_file(&beside.join(&path), folder_of(&beside.join(&path)))?,
            None if folder.join("mod.rs").exists() => self.read_file(&folder.join("mod.rs"), folder)?,
            None => self.read_file(&folder.with_extension("rs"), folder)?,
        }
        let conditional = item.attrs.iter().flat_map(|attribute| arguments_of(&attribute.meta, "cfg_attr"));
        for path in conditional.filter_map(|meta| path_in(&meta)) {
            self.read_file(&beside.join(&path), folder_of(&beside.join(&path)))?;
        }
        Ok(())
    }

    fn define(&mut self, name: &Ident) {
        if !self.at.is_in_block {
            self.module().items.insert(name.to_string());
        }
    }

    fn define_type(&mut self, name: &Ident) {
        self.define(name);
        let file_and_line = format!("{}:{}", self.at.file, name.span().start().line);
        self.tree.types.push(TypeDefinition { name: name.to_string(), scope: self.at.scope.clone(), file_and_line });
    }

    fn mention(&mut self, path: Vec<String>) {
        if !self.at.is_test_only && !path.is_empty() {
            self.module().paths.insert(path);
        }
    }

    fn read_use(&mut self, tree: &UseTree, mut path: Vec<String>, is_reexport: bool) {
        let (name, alias) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.read_use(&step.tree, path, is_reexport);
            }
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.read_use(tree, path.clone(), is_reexport);
                }
                return;
            }
            UseTree::Glob(_) => return self.module().globs.push(path),
            UseTree::Name(leaf) => (&leaf.ident, None),
            UseTree::Rename(leaf) => (&leaf.ident, Some(leaf.rename.to_string())),
        };
        let own_name = if name == "self" { path.last().cloned() } else { Some(name.to_string()) };
        path.push(name.to_string());
        if !is_reexport {
            self.mention(path.clone());
        }
        self.module().aliases.extend(alias.or(own_name).map(|alias| (alias, path)));
    }

    /// A macro's input has no known grammar, so whatever looks like a path or a type's definition is taken for one.
    fn read_tokens(&mut self, tokens: TokenStream) {
        let tokens: Vec<_> = tokens.into_iter().collect();
        let is_mark = |token: &TokenTree, mark| matches!(token, TokenTree::Punct(it) if it.as_char() == mark);
        let mut rest = &tokens[..];
        let mut path = Vec::new();
        while let [token, after @ ..] = rest {
            rest = after;
            match (token, after) {
                (TokenTree::Group(group), _) => {
                    self.mention(std::mem::take(&mut path));
                    self.read_tokens(group.stream());
                }
                (TokenTree::Ident(word), [TokenTree::Ident(name), ..])
                    if ["struct", "enum", "trait", "union"].iter().any(|keyword| word == keyword) =>
                {
                    self.define_type(name);
                }
                (TokenTree::Ident(name), [a, b, more @ ..]) if is_mark(a, ':') && is_mark(b, ':') => {
                    path.push(name.to_string());
                    rest = more;
                }
                // A lone word in lower case may be anything: a field, a key or a variable.
                (TokenTree::Ident(name), _) if !path.is_empty() || name.to_string().starts_with(char::is_uppercase) => {
                    path.push(name.to_string());
                    self.mention(std::mem::take(&mut path));
                }
                _ => self.mention(std::mem::take(&mut path)),
            }
        }
    }
}

impl Visit<'_> for CrateParser<'_> {
    fn visit_item(&mut self, item: &Item) {
        let outer = self.at.clone();
        match item {
            Item::Struct(it) => self.define_type(&it.ident),
            Item::Enum(it) => self.define_type(&it.ident),
            Item::Trait(it) => self.define_type(&it.ident),
            Item::Union(it) => self.define_type(&it.ident),
            Item::Type(it) if !self.at.is_in_block => self.define_type(&it.ident),
            Item::Fn(it) => self.define(&it.sig.ident),
            Item::Const(it) => self.define(&it.ident),
            Item::Static(it) => self.define(&it.ident),
            Item::Macro(syn::ItemMacro { ident: Some(name), .. }) => self.define(name),
            _ => {}
        }
        visit::visit_item(self, item);
        self.at = outer;
    }

    fn visit_impl_item(&mut self, item: &syn::ImplItem) {
        let outer = self.at.clone();
        visit::visit_impl_item(self, item);
        self.at = outer;
    }

    fn visit_field(&mut self, field: &syn::Field) {
        let outer = self.at.clone();
        visit::visit_field(self, field);
        self.at = outer;
    }

    fn visit_block(&mut self, block: &syn::Block) {
        let outer = self.at.clone();
        let start = block.brace_token.span.open().start();
        self.at.scope = format!("{}:{}:{}", self.at.file, start.line, start.column);
        self.at.is_in_block = true;
        for statement in &block.stmts {
            self.at.is_test_only = outer.is_test_only;
            self.visit_stmt(statement);
        }
        self.at = outer;
    }

    /// Attributes are visited before what they belong to, and the methods above undo their effect.
    fn visit_attribute(&mut self, attribute: &Attribute) {
        self.at.is_test_only |= arguments_of(&attribute.meta, "cfg").iter().any(requires_test);
        if let Meta::List(list) = &attribute.meta {
            self.read_tokens(list.tokens.clone());
        }
    }

    fn visit_item_mod(&mut self, item: &ItemMod) {
        for attribute in &item.attrs {
            self.visit_attribute(attribute);
        }
        if let Err(error) = self.read_module(item) {
            self.error.get_or_insert(error);
        }
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        for attribute in &item.attrs {
            self.visit_attribute(attribute);
        }
        self.read_use(&item.tree, Vec::new(), !matches!(item.vis, Visibility::Inherited));
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.leading_colon.is_none() {
            self.mention(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }

    fn visit_pat_ident(&mut self, pattern: &syn::PatIdent) {
        self.module().variables.insert(pattern.ident.to_string());
        visit::visit_pat_ident(self, pattern);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.visit_path(&call.path);
        self.read_tokens(call.tokens.clone());
    }
}

fn folder_of(file: &Path) -> PathBuf {
    file.parent().expect("a file lies in a folder").to_owned()
}

/// The arguments of `name(...)`, or none if `meta` is something else.
fn arguments_of(meta: &Meta, name: &str) -> Vec<Meta> {
    let list = meta.require_list().ok().filter(|list| list.path.is_ident(name));
    let arguments = list.and_then(|list| list.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated).ok());
    arguments.into_iter().flatten().collect()
}

fn requires_test(condition: &Meta) -> bool {
    condition.path().is_ident("test") || arguments_of(condition, "all").iter().any(requires_test)
}

/// The file in `path = "..."`.
fn path_in(meta: &Meta) -> Option<String> {
    match &meta.require_name_value().ok().filter(|pair| pair.path.is_ident("path"))?.value {
        Expr::Lit(ExprLit { lit: Lit::Str(path), .. }) => Some(path.value()),
        _ => None,
    }
}
