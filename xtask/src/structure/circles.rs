//! Files of one crate that import each other in a circle.

use std::collections::{BTreeMap, BTreeSet};

use petgraph::algo::astar;
use petgraph::graphmap::DiGraphMap;

use super::tree::{ModuleTree, Resolution};

/// The importing file, and the file that defines the items.
type FileImport<'a> = (&'a str, &'a str);
type ImportGraph<'a> = DiGraphMap<&'a str, ()>;

/// Circles, the shortest first. Each is taken to be broken where it imports the fewest items, so that a tangle
/// gives a few findings, and not one for every way round it.
pub fn find(tree: &ModuleTree) -> Vec<String> {
    let imports = imports(tree);
    let mut graph = ImportGraph::from_edges(imports.keys().copied());
    let mut suspects: Vec<_> = imports.keys().copied().collect();
    suspects.sort_by_cached_key(|&import| circle_through(&graph, import).map(|circle| circle.len()));

    let mut findings = Vec::new();
    for import in suspects {
        while let Some(circle) = circle_through(&graph, import) {
            let mut finding =
                "these files import each other in a circle; move what they share to a new file:".to_owned();
            for import @ (from, to) in &circle {
                let items = imports[import].iter().map(String::as_str).collect::<Vec<_>>().join(", ");
                finding += &format!("\n    {from} -> {to}: {items}");
            }
            findings.push(finding);
            let (from, to) = circle.iter().min_by_key(|&import| imports[import].len()).expect("a circle has imports");
            graph.remove_edge(from, to);
        }
    }
    findings
}

/// The imports of the shortest circle that starts with the given one.
fn circle_through<'a>(graph: &ImportGraph<'a>, (from, to): FileImport<'a>) -> Option<Vec<FileImport<'a>>> {
    graph.edge_weight(from, to)?;
    let (_, way_back) = astar(graph, to, |file| file == from, |_| 1, |_| 0)?;
    Some(std::iter::once((from, to)).chain(way_back.windows(2).map(|pair| (pair[0], pair[1]))).collect())
}

/// The items that each file takes from each other file.
fn imports(tree: &ModuleTree) -> BTreeMap<FileImport<'_>, BTreeSet<String>> {
    let mut imports = BTreeMap::<_, BTreeSet<_>>::new();
    for (id, importer) in tree.modules.iter().enumerate() {
        let is_variable = |path: &[String]| matches!(path, [name] if importer.variables.contains(name));
        for path in importer.paths.iter().filter(|path| !is_variable(path)) {
            if let Resolution::Item { module, name } = tree.resolve(id, path)
                && tree.modules[module].file != importer.file
            {
                imports.entry((&*importer.file, &*tree.modules[module].file)).or_default().insert(name);
            }
        }
    }
    imports
}
