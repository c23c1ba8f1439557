//! Graphs with explicit nodes, and executable graphs.

use std::ffi::c_void;

use super::{Copy3d, put, unsupported};
use crate::model::{Action, Call, Fill, Graph, Handle, INVALID_VALUE, Result, valid};

/// `CUDA_KERNEL_NODE_PARAMS_v2`.
#[repr(C)]
#[derive(Default)]
pub struct KernelNode {
    pub function: Handle,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared: u32,
    pub arguments: *const *const c_void,
    pub extra: *const *const c_void,
    pub kernel: Handle,
    pub context: Handle,
}

/// `CUDA_MEMSET_NODE_PARAMS_v1`.
#[repr(C)]
pub struct FillNode {
    pub address: usize,
    pub pitch: usize,
    pub value: u32,
    pub element: u32,
    pub width: usize,
    pub height: usize,
}

unsafe fn kernel(call: &mut Call, node: *const KernelNode) -> Result<Action> {
    // SAFETY: the caller's pointers are valid unless they are null.
    unsafe {
        let KernelNode { function, grid, block, shared, arguments, extra, .. } =
            *node.as_ref().ok_or(INVALID_VALUE)?;
        if function == 0 || !extra.is_null() {
            unsupported("a node with no `func`, or with arguments in `extra`");
        }
        call.kernel_call(function, [grid, block], shared, arguments).map(Action::Kernel)
    }
}

fn copy(node: Option<&Copy3d>) -> Result<Action> {
    node.ok_or(INVALID_VALUE)?.sides().map(|(to, from, size)| Action::Copy { to, from, size })
}

fn fill(node: Option<&FillNode>) -> Result<Action> {
    let FillNode { address, pitch, value, element, width, height } = *node.ok_or(INVALID_VALUE)?;
    let element = element as usize;
    valid(matches!(element, 1 | 2 | 4) && (height == 1 || pitch / element >= width))?;
    Ok(Action::Fill(Fill { address, pitch, value, element, width, height }))
}

unsafe fn handles<'a>(first: *const Handle, count: usize) -> Result<&'a [Handle]> {
    if count == 0 {
        return Ok(&[]);
    }
    // SAFETY: the caller's pointer has that many.
    valid(!first.is_null()).map(|()| unsafe { std::slice::from_raw_parts(first, count) })
}

exports! { call;
    fn cuGraphCreate(graph: *mut Handle, flags: u32) {
        valid(flags == 0).and_then(|()| put(graph, call.add_graph(Graph::default())))
    }
    fn cuGraphDestroy | hipGraphDestroy(graph: Handle) { valid(graph != 0).map(|()| call.destroy_graph(graph)) }
    fn cuGraphAddKernelNode_v2(node: *mut Handle, graph: Handle, after: *const Handle, count: usize, params: *const KernelNode) {
        let (action, context) = (kernel(call, params)?, call.current());
        put(node, call.add_node(graph, handles(after, count)?, action, context)?)
    }
    fn cuGraphAddMemcpyNode(node: *mut Handle, graph: Handle, after: *const Handle, count: usize, params: *const Copy3d, context: Handle) {
        put(node, call.add_node(graph, handles(after, count)?, copy(params.as_ref())?, context)?)
    }
    fn cuGraphAddMemsetNode(node: *mut Handle, graph: Handle, after: *const Handle, count: usize, params: *const FillNode, context: Handle) {
        put(node, call.add_node(graph, handles(after, count)?, fill(params.as_ref())?, context)?)
    }

    fn cuGraphInstantiateWithFlags(executable: *mut Handle, graph: Handle, flags: u64) {
        if flags != 0 {
            unsupported("instantiating a graph with flags");
        }
        put(executable, call.instantiate(graph)?)
    }
    fn cuGraphExecKernelNodeSetParams_v2(executable: Handle, node: Handle, params: *const KernelNode) {
        let (action, context) = (kernel(call, params)?, call.current());
        call.update_node(executable, node, action, context)
    }
    fn cuGraphExecMemcpyNodeSetParams(executable: Handle, node: Handle, params: *const Copy3d, context: Handle) {
        call.update_node(executable, node, copy(params.as_ref())?, context)
    }
    fn cuGraphExecMemsetNodeSetParams(executable: Handle, node: Handle, params: *const FillNode, context: Handle) {
        call.update_node(executable, node, fill(params.as_ref())?, context)
    }
    fn cuGraphLaunch(executable: Handle, stream: Handle) { call.launch_graph(executable, stream) }
    fn cuGraphExecDestroy(executable: Handle) { call.destroy_executable(executable) }
}
