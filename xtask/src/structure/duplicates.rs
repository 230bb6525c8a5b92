//! Type names that are defined more than once.

use std::collections::BTreeMap;

use super::tree::ModuleTree;

pub fn find(trees: &[ModuleTree]) -> Vec<String> {
    let mut places_by_scope = BTreeMap::<&str, BTreeMap<&str, &str>>::new();
    for it in trees.iter().flat_map(|tree| &tree.types) {
        places_by_scope.entry(&it.name).or_default().entry(&it.scope).or_insert(&it.file_and_line);
    }
    let repeated = places_by_scope.into_iter().filter(|(_, places)| places.len() > 1);
    repeated
        .map(|(name, places)| {
            let places = places.into_values().collect::<Vec<_>>().join(", ");
            format!("`{name}` is defined more than once; give each a specific name: {places}")
        })
        .collect()
}
