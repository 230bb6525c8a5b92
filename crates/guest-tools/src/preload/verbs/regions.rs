//! Memory regions. The engine has let go of one before its driver unpins it.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::NonNull;

use vuswitch_guest_abi::verbs::{RegionTerms, VerbsRequest};

use super::context::{ByAddress, EngineContext, context_of, lock};
use super::types::{ALLOC_MW, IbvMr, IbvPd};
use crate::agent::note;
use crate::next::set_errno;

static REGIONS: ByAddress<RegionTerms> = ByAddress::new();

/// Keeps a domain's later pairs on soft RoCE. `false`: it is too late, since it has announced some.
fn close_domain(engine: &EngineContext, domain: u32, reason: &str) -> bool {
    let is_free = !engine.has_pairs(domain);
    if is_free {
        lock(&engine.closed_domains).insert(domain);
    }
    note(format!("rdma domain {domain}"), if is_free { "rxe" } else { "engine" }, reason);
    is_free
}

/// `false`: pairs on the engine could not use it.
fn announce(region: &IbvMr, terms: RegionTerms) -> bool {
    let Some(engine) = context_of(region.context) else { return true };
    let outcome = match region.rkey == 0 || region.rkey == region.lkey {
        true => engine.ask(VerbsRequest::AddRegion(terms), None),
        false => Err("a region has two keys".to_owned()),
    };
    REGIONS.set(region, Some(terms));
    outcome.map_or_else(|reason| close_domain(&engine, terms.domain, &reason), |_| true)
}

fn withdraw(region: &IbvMr) -> Option<RegionTerms> {
    let terms = *REGIONS.set(region, None)?;
    let _ = context_of(region.context)?.ask(VerbsRequest::RemoveRegion { key: terms.key }, None);
    Some(terms)
}

#[unsafe(no_mangle)]
extern "C-unwind" fn ibv_reg_mr_iova2(
    pd: &IbvPd,
    start: *mut c_void,
    len: usize,
    address: u64,
    access: c_uint,
) -> Option<&'static IbvMr> {
    let region: Option<&IbvMr> = next!(ibv_reg_mr_iova2(pd, start, len, address, access));
    let region = region?;
    let virtual_address = start.addr() as u64;
    if announce(
        region,
        RegionTerms { key: region.lkey, domain: pd.handle, address, virtual_address, len: len as u64, access },
    ) {
        return Some(region);
    }
    ibv_dereg_mr(region);
    set_errno(libc::ENOMEM);
    None
}

#[unsafe(no_mangle)]
extern "C-unwind" fn ibv_reg_mr_iova(
    pd: &IbvPd,
    start: *mut c_void,
    len: usize,
    address: u64,
    access: c_uint,
) -> Option<&'static IbvMr> {
    ibv_reg_mr_iova2(pd, start, len, address, access)
}

#[unsafe(no_mangle)]
extern "C-unwind" fn ibv_reg_mr(pd: &IbvPd, start: *mut c_void, len: usize, access: c_uint) -> Option<&'static IbvMr> {
    ibv_reg_mr_iova2(pd, start, len, start.addr() as u64, access)
}

#[unsafe(no_mangle)]
extern "C-unwind" fn ibv_dereg_mr(region: *const IbvMr) -> c_int {
    // SAFETY: the program passes a region, which lives until the real call succeeds.
    let alive = || unsafe { &*region };
    let terms = withdraw(alive());
    let result: c_int = next!(ibv_dereg_mr(region));
    if let Some(terms) = terms.filter(|_| result != 0) {
        announce(alive(), terms);
    }
    result
}

#[unsafe(no_mangle)]
extern "C-unwind" fn ibv_rereg_mr(
    region: NonNull<IbvMr>,
    changes: c_int,
    pd: Option<&IbvPd>,
    start: *mut c_void,
    len: usize,
    access: c_uint,
) -> c_int {
    const TRANSLATION: c_int = 1;
    const DOMAIN: c_int = 2;
    const ACCESS: c_int = 4;
    // SAFETY: the program passes a region, which the real call may change but does not free.
    let current = || unsafe { region.as_ref() };
    let terms = withdraw(current());
    let result: c_int = next!(ibv_rereg_mr(region, changes, pd, start, len, access));
    let has_changed = |what| result == 0 && changes & what != 0;
    let Some(mut terms) = terms else { return result };
    if has_changed(TRANSLATION) {
        terms = RegionTerms {
            address: start.addr() as u64,
            virtual_address: start.addr() as u64,
            len: len as u64,
            ..terms
        };
    }
    terms.domain = pd.filter(|_| has_changed(DOMAIN)).map_or(terms.domain, |pd| pd.handle);
    terms.access = if has_changed(ACCESS) { access } else { terms.access };
    announce(current(), RegionTerms { key: current().lkey, ..terms });
    result
}

pub extern "C-unwind" fn alloc_mw(pd: &IbvPd, kind: c_int) -> *mut c_void {
    match context_of(pd.context).filter(|engine| close_domain(engine, pd.handle, "the engine has no memory windows")) {
        Some(engine) => call_at!(engine.provider(ALLOC_MW), (pd, kind)),
        None => {
            set_errno(libc::EOPNOTSUPP);
            std::ptr::null_mut()
        }
    }
}
