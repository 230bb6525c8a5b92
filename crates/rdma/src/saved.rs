//! An engine, as one version of the switch hands it to the next. Later versions must read this form.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};
use vuswitch_guest_abi::PageRuns;
use vuswitch_guest_abi::verbs::{MOST_PINNED, PairAttributes, PairTerms, RegionTerms, VerbsRefusal, VerbsRequest};
use vuswitch_virtqueue::PinnedPages;

use crate::engine::Engine;

#[derive(Serialize, Deserialize)]
pub struct SavedEngine {
    regions: Vec<(u64, RegionTerms, PageRuns)>,
    queues: Vec<SavedCompletionQueue>,
    pairs: Vec<SavedQueuePair>,
    events: Vec<(u64, u32)>,
}

#[derive(Serialize, Deserialize)]
struct SavedCompletionQueue {
    owner: u64,
    queue: u32,
    entries: u32,
    pages: PageRuns,
    produced: u32,
}

#[derive(Serialize, Deserialize)]
struct SavedQueuePair {
    owner: u64,
    terms: PairTerms,
    pages: PageRuns,
    attributes: PairAttributes,
    peer: Option<(Ipv4Addr, u32)>,
    has_failed: bool,
    consumed: [u32; 2],
    moved: [usize; 2],
}

impl Engine {
    pub fn save(&self) -> SavedEngine {
        let tables = self.adapter.tables();
        let queues = tables.queues.iter().map(|(&(owner, queue), it)| SavedCompletionQueue {
            owner,
            queue,
            entries: it.layout.count,
            pages: it.pages.runs(),
            produced: it.produced,
        });
        let pairs = tables.pairs.values().map(|it| SavedQueuePair {
            owner: it.owner,
            terms: it.terms,
            pages: it.pages.runs(),
            attributes: it.attributes,
            peer: it.peer,
            has_failed: it.has_failed,
            consumed: it.consumed,
            moved: it.moved,
        });
        SavedEngine {
            regions: tables.regions.iter().map(|(&(owner, _), it)| (owner, it.terms, it.pages.runs())).collect(),
            queues: queues.collect(),
            pairs: pairs.collect(),
            events: tables.events.iter().copied().collect(),
        }
    }

    /// Call on a new one.
    pub fn restore(&mut self, saved: SavedEngine) -> Result<(), VerbsRefusal> {
        let pinned = |runs: &PageRuns| {
            let mut pages = PinnedPages::default();
            pages.extend(runs, MOST_PINNED).map(|()| pages).map_err(|_| VerbsRefusal::Invalid)
        };
        let mut tables = self.adapter.tables();
        for (owner, terms, pages) in &saved.regions {
            tables.change(*owner, VerbsRequest::AddRegion(*terms), pinned(pages)?)?;
        }
        for SavedCompletionQueue { owner, queue, entries, pages, produced } in saved.queues {
            tables.change(owner, VerbsRequest::AddQueue { queue, entries }, pinned(&pages)?)?;
            tables.queues.entry((owner, queue)).and_modify(|it| it.produced = produced);
        }
        for it in &saved.pairs {
            tables.change(it.owner, VerbsRequest::AddPair(it.terms), pinned(&it.pages)?)?;
            tables.pairs.entry(it.terms.number).and_modify(|pair| {
                pair.attributes = it.attributes;
                pair.peer = it.peer;
                pair.has_failed = it.has_failed;
                pair.consumed = it.consumed;
                pair.moved = it.moved;
            });
        }
        tables.events.extend(saved.events);
        drop(tables);
        saved.pairs.iter().for_each(|pair| self.ring(pair.terms.number));
        Ok(())
    }
}
