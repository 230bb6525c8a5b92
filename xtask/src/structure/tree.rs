//! A crate's modules, and where a path that is written in one of them leads.

use std::collections::{BTreeMap, BTreeSet};

/// An index into [`ModuleTree::modules`].
pub type ModuleId = usize;
pub const ROOT: ModuleId = 0;

#[derive(Default)]
pub struct ModuleTree {
    pub modules: Vec<Module>,
    pub types: Vec<TypeDefinition>,
}

#[derive(Default)]
pub struct Module {
    pub file: String,
    pub parent: Option<ModuleId>,
    pub children: BTreeMap<String, ModuleId>,
    /// The names of the items that it defines.
    pub items: BTreeSet<String>,
    /// What each name that a `use` brings in stands for. A name may stand for a module and a function at once.
    pub aliases: Vec<(String, Vec<String>)>,
    pub globs: Vec<Vec<String>>,
    /// The paths in its code and private `use` lines, outside tests.
    pub paths: BTreeSet<Vec<String>>,
    /// Its local variables, which hide functions of the same name.
    pub variables: BTreeSet<String>,
}

pub struct TypeDefinition {
    pub name: String,
    /// The module or block that it is in. Only alternatives under `cfg` can share both a scope and a name.
    pub scope: String,
    pub file_and_line: String,
}

/// What a path names.
#[derive(Clone)]
pub enum Resolution {
    Module(ModuleId),
    Item { module: ModuleId, name: String },
    OtherCrate,
}

/// The lookups under way, which end the search when globs or aliases lead back to themselves.
type Lookups = Vec<(ModuleId, String, bool)>;

impl ModuleTree {
    pub fn resolve(&self, from: ModuleId, path: &[String]) -> Resolution {
        self.follow(from, path, false, &mut Vec::new())
    }

    fn follow(&self, from: ModuleId, path: &[String], is_prefix: bool, lookups: &mut Lookups) -> Resolution {
        let mut module = from;
        for (index, name) in path.iter().enumerate() {
            let is_prefix = is_prefix || index + 1 < path.len();
            let found = match name.as_str() {
                "crate" => Some(Resolution::Module(ROOT)),
                "self" => Some(Resolution::Module(module)),
                "super" => self.modules[module].parent.map(Resolution::Module),
                _ => self.look_up(module, name, is_prefix, lookups),
            };
            match found {
                Some(Resolution::Module(next)) => module = next,
                Some(end) => return end,
                None if index == 0 => return Resolution::OtherCrate,
                // The code compiles, so a macro must have defined it there.
                None => return Resolution::Item { module, name: name.clone() },
            }
        }
        Resolution::Module(module)
    }

    /// Where a module and a function share a name, a prefix of a path means the module, and its end the function.
    fn look_up(&self, id: ModuleId, name: &str, is_prefix: bool, lookups: &mut Lookups) -> Option<Resolution> {
        let lookup = (id, name.to_owned(), is_prefix);
        if lookups.contains(&lookup) {
            return None;
        }
        lookups.push(lookup);
        let module = &self.modules[id];
        let mut found = Vec::new();
        found.extend(module.children.get(name).copied().map(Resolution::Module));
        if module.items.contains(name) {
            found.push(Resolution::Item { module: id, name: name.to_owned() });
        }
        for (_, path) in module.aliases.iter().filter(|(alias, _)| alias == name) {
            found.push(self.follow(id, path, is_prefix, lookups));
        }
        if found.is_empty() {
            for glob in &module.globs {
                if let Resolution::Module(source) = self.follow(id, glob, true, lookups) {
                    found.extend(self.look_up(source, name, is_prefix, lookups));
                }
            }
        }
        lookups.pop();
        let preferred = found.iter().find(|it| matches!(it, Resolution::Module(_)) == is_prefix);
        preferred.or(found.first()).cloned()
    }
}
