//! CUDA graphs. A list of launches that keeps coming back, as a decoded token's does, becomes one call to the driver.
//! What changes from token to token is in the step's tables, and not in the launches.

use std::collections::HashMap;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult};

use super::call::{self, Identity};
use super::card::{Raw, written};
use super::queue::Queue;
use crate::stream::Call;

/// Making a graph costs several times as much as launching its kernels, so a list must show that it comes back.
const USES_BEFORE_A_GRAPH: usize = 2;
const MOST_LISTS: usize = 128;

struct Graph {
    queue: Arc<Queue>,
    executable: Raw<sys::CUgraphExec_st>,
}

impl Graph {
    /// It is built node by node. Capturing the stream would restrict what other threads may do meanwhile.
    fn new(queue: &Arc<Queue>, calls: &[Call]) -> Result<Self, CUresult> {
        // SAFETY: the pointer is to a live value.
        let graph = written(null_mut(), |out| queue.attempt(|| unsafe { sys::cuGraphCreate(out, 0) }))?;
        let add = |last: Option<sys::CUgraphNode>, call| {
            let needs = last.as_slice();
            let first = needs.first().map_or(std::ptr::null(), std::ptr::from_ref);
            let add = |out| {
                // SAFETY: the node before is of this graph, and the driver copies the parameters.
                call::described(call, |it| unsafe { sys::cuGraphAddKernelNode_v2(out, graph, first, needs.len(), it) })
            };
            written(null_mut(), add).map(Some)
        };
        // SAFETY: the graph is whole.
        let instantiate = |_| written(null_mut(), |out| unsafe { sys::cuGraphInstantiateWithFlags(out, graph, 0) });
        let executable = calls.iter().try_fold(None, add).and_then(instantiate);
        // SAFETY: an executable graph does not need the one that it was made from.
        unsafe { sys::cuGraphDestroy(graph) };
        Ok(Self { executable: Raw(executable?), queue: queue.clone() })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: nothing else has it. If it is running, the driver frees it afterwards.
        self.queue.attempt(|| unsafe { sys::cuGraphExecDestroy(self.executable.0) });
    }
}

#[derive(Default)]
struct List {
    uses: usize,
    last_use: u64,
    graph: Option<Graph>,
}

#[derive(Default)]
pub struct Graphs {
    lists: HashMap<Vec<Identity>, List>,
    clock: u64,
}

impl Graphs {
    pub fn launch(&mut self, queue: &Arc<Queue>, calls: &[Call]) {
        if self.lists.len() > MOST_LISTS {
            let oldest = self.lists.values().map(|list| list.last_use).min();
            self.lists.retain(|_, list| Some(list.last_use) != oldest);
        }
        let list = self.lists.entry(calls.iter().map(call::identity).collect()).or_default();
        if list.uses == USES_BEFORE_A_GRAPH && calls.len() > 1 {
            // Without one, such as for want of memory, the kernels are launched one by one.
            list.graph = Graph::new(queue, calls).inspect_err(|error| tracing::debug!("No CUDA graph: {error:?}")).ok();
        }
        self.clock += 1;
        (list.uses, list.last_use) = (list.uses + 1, self.clock);
        match &list.graph {
            // SAFETY: its launches are these calls, whose buffers are alive.
            Some(graph) => queue.enqueue(|stream| unsafe { sys::cuGraphLaunch(graph.executable.0, stream) }),
            None => calls.iter().for_each(|call| call::launch(queue, call)),
        }
    }
}
