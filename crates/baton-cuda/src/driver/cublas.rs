//! cuBLASLt, for one kind of product: rows of bf16 inputs times a bf16 weight, giving rows of f32.
//!
//! cuBLASLt is column-major, so in its terms the product is outputs = weightᵀ × inputs.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::{Arc, LazyLock};

use baton_engine::DeviceError;
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::*;
use cudarc::cublaslt::sys::cudaDataType::{CUDA_R_16BF, CUDA_R_32F};
use cudarc::cublaslt::sys::{
    self, cublasComputeType_t, cublasLtHandle_t as Handle, cublasLtMatmulDesc_t as Operation,
    cublasLtMatmulDescAttributes_t, cublasLtMatmulHeuristicResult_t as Suggestion,
    cublasLtMatmulPreference_t as Preference, cublasLtMatmulPreferenceAttributes_t,
    cublasLtMatrixLayout_t as Layout, cublasStatus_t as Status, cudaDataType, cudaStream_t,
};

use super::library::functions;
use super::toolkit::{not_found, require_recent, toolkit_files};
use super::{Address, Buffer, Gpu, Version};
use crate::Result;

/// The size that NVIDIA recommends for Hopper. With less, cuBLASLt does not offer its fastest kernels.
const WORKSPACE_BYTES: usize = 32 << 20;
const TRANSPOSED: i32 = 1;
const NO_SPLIT_K: u32 = 0;

/// One of cuBLASLt's algorithms. It is plain data, which can be stored and used again with the same version of the
/// library.
pub(crate) type Algorithm = [u64; 8];

functions! { Functions {
    cublasLtGetVersion() -> usize;
    cublasLtCreate(*mut Handle) -> Status;
    cublasLtDestroy(Handle) -> Status;
    cublasLtMatmulDescCreate(*mut Operation, cublasComputeType_t, cudaDataType) -> Status;
    cublasLtMatmulDescDestroy(Operation) -> Status;
    cublasLtMatmulDescSetAttribute(Operation, cublasLtMatmulDescAttributes_t, *const c_void, usize) -> Status;
    cublasLtMatrixLayoutCreate(*mut Layout, cudaDataType, u64, u64, i64) -> Status;
    cublasLtMatrixLayoutDestroy(Layout) -> Status;
    cublasLtMatmulPreferenceCreate(*mut Preference) -> Status;
    cublasLtMatmulPreferenceDestroy(Preference) -> Status;
    cublasLtMatmulPreferenceSetAttribute(Preference, cublasLtMatmulPreferenceAttributes_t, *const c_void, usize) -> Status;
    cublasLtMatmulAlgoGetHeuristic(
        Handle, Operation, Layout, Layout, Layout, Layout, Preference, c_int, *mut Suggestion, *mut c_int
    ) -> Status;
    cublasLtMatmulAlgoCheck(
        Handle, Operation, Layout, Layout, Layout, Layout, *const sys::cublasLtMatmulAlgo_t, *mut Suggestion
    ) -> Status;
    cublasLtMatmul(
        Handle, Operation, *const c_void, *const c_void, Layout, *const c_void, Layout, *const c_void, *const c_void,
        Layout, *mut c_void, Layout, *const sys::cublasLtMatmulAlgo_t, *mut c_void, usize, cudaStream_t
    ) -> Status;
}}

fn library() -> Result<&'static Functions> {
    static LIBRARY: LazyLock<Result<Functions>> = LazyLock::new(|| {
        let name = "cuBLASLt";
        let stem = "libcublasLt";
        Functions::load(name, &toolkit_files(stem)).unwrap_or_else(|| Err(not_found(name, stem)))
    });
    LIBRARY.as_ref().map_err(Clone::clone)
}

fn check(status: Status) -> Result<()> {
    if status == Status::CUBLAS_STATUS_SUCCESS {
        return Ok(());
    }
    Err(DeviceError(format!("cuBLASLt failed with {status:?}")))
}

pub(crate) fn cublas_version() -> Result<Version> {
    let library = library()?;
    // SAFETY: the call takes nothing.
    let code = unsafe { (library.cublasLtGetVersion)() };
    let major = code / 10_000;
    let number = format!("{major}.{}.{}", code / 100 % 100, code % 100);
    require_recent("cuBLASLt", major, Version { number, file: library.file.clone() })
}

/// One of the library's objects, with the function that destroys it.
struct Owned<T> {
    handle: *mut T,
    destroy: unsafe extern "C" fn(*mut T) -> Status,
}

impl<T> Owned<T> {
    fn new(
        create: impl FnOnce(*mut *mut T) -> Status,
        destroy: unsafe extern "C" fn(*mut T) -> Status,
    ) -> Result<Self> {
        let mut handle = ptr::null_mut();
        check(create(&raw mut handle))?;
        Ok(Self { handle, destroy })
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the function is the one for this type, and the handle is not used again.
        unsafe { (self.destroy)(self.handle) };
    }
}

/// The sizes of one product.
pub(crate) struct Problem {
    name: String,
    weight: Owned<sys::cublasLtMatrixLayoutOpaque_t>,
    inputs: Owned<sys::cublasLtMatrixLayoutOpaque_t>,
    outputs: Owned<sys::cublasLtMatrixLayoutOpaque_t>,
}

impl Problem {
    pub(crate) fn new(outputs: usize, inputs: usize, rows: usize) -> Result<Self> {
        let library = library()?;
        let layout = |element, height: usize, width: usize| {
            // SAFETY: the pointer is to a live handle.
            let create = |layout| unsafe {
                (library.cublasLtMatrixLayoutCreate)(
                    layout,
                    element,
                    height as u64,
                    width as u64,
                    height as i64,
                )
            };
            Owned::new(create, library.cublasLtMatrixLayoutDestroy)
        };
        Ok(Self {
            name: format!("matmul ({outputs} × {inputs})"),
            weight: layout(CUDA_R_16BF, inputs, outputs)?,
            inputs: layout(CUDA_R_16BF, inputs, rows)?,
            outputs: layout(CUDA_R_32F, outputs, rows)?,
        })
    }

    /// The layouts of the matrices that cuBLASLt calls A, B, C and D.
    fn layouts(&self) -> [Layout; 4] {
        [self.weight.handle, self.inputs.handle, self.outputs.handle, self.outputs.handle]
    }
}

/// The addresses of one product's matrices. Each must be a multiple of 256.
#[derive(Clone, Copy)]
pub(crate) struct Operands {
    pub(crate) weight: Address,
    pub(crate) inputs: Address,
    pub(crate) outputs: Address,
}

pub(crate) struct Cublas {
    gpu: Arc<Gpu>,
    library: &'static Functions,
    /// Declared before the handles, because dropping a buffer waits for the products that are still running.
    workspace: Buffer<u8>,
    preference: Owned<sys::cublasLtMatmulPreferenceOpaque_t>,
    operation: Owned<sys::cublasLtMatmulDescOpaque_t>,
    context: Owned<sys::cublasLtContext>,
}

impl Cublas {
    pub(crate) fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        cublas_version()?;
        let library = library()?;
        let workspace = Buffer::new(gpu, WORKSPACE_BYTES)?;
        let in_f32 = cublasComputeType_t::CUBLAS_COMPUTE_32F;
        let transpose = cublasLtMatmulDescAttributes_t::CUBLASLT_MATMUL_DESC_TRANSA;
        // SAFETY: the handles are live, and each value has the type and size of its attribute.
        unsafe {
            let context = Owned::new(|context| (library.cublasLtCreate)(context), library.cublasLtDestroy)?;
            let create = |operation| (library.cublasLtMatmulDescCreate)(operation, in_f32, CUDA_R_32F);
            let operation = Owned::new(create, library.cublasLtMatmulDescDestroy)?;
            let transposed = ptr::from_ref(&TRANSPOSED).cast();
            check((library.cublasLtMatmulDescSetAttribute)(operation.handle, transpose, transposed, 4))?;

            let create = |preference| (library.cublasLtMatmulPreferenceCreate)(preference);
            let preference = Owned::new(create, library.cublasLtMatmulPreferenceDestroy)?;
            let prefer = |attribute, value: &[u8]| {
                let set = library.cublasLtMatmulPreferenceSetAttribute;
                check(set(preference.handle, attribute, value.as_ptr().cast(), value.len()))
            };
            prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &WORKSPACE_BYTES.to_ne_bytes())?;
            prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &NO_SPLIT_K.to_ne_bytes())?;
            Ok(Self { gpu: gpu.clone(), library, workspace, preference, operation, context })
        }
    }

    /// Returns between one and `most` algorithms without split-K, in the order of the speed that the library
    /// expects.
    pub(crate) fn suggest(&self, problem: &Problem, most: usize) -> Result<Vec<Algorithm>> {
        let [a, b, c, d] = problem.layouts();
        let context = self.context.handle;
        let operation = self.operation.handle;
        let preference = self.preference.handle;
        let mut suggestions = vec![blank_suggestion(); most];
        let mut count = 0;
        // SAFETY: all handles are live, and there is room for `most` suggestions.
        check(unsafe {
            let ask = self.library.cublasLtMatmulAlgoGetHeuristic;
            ask(
                context,
                operation,
                a,
                b,
                c,
                d,
                preference,
                most as c_int,
                suggestions.as_mut_ptr(),
                &raw mut count,
            )
        })?;
        let usable = suggestions[..count as usize].iter().filter(|each| check(each.state).is_ok());
        let algorithms: Vec<_> = usable.map(|suggestion| suggestion.algo.data).collect();
        if algorithms.is_empty() {
            return Err(DeviceError(format!("cuBLASLt has no algorithm for a {}", problem.name)));
        }
        Ok(algorithms)
    }

    /// Whether an algorithm that was suggested for another problem can run this one.
    pub(crate) fn supports(&self, problem: &Problem, algorithm: &Algorithm) -> bool {
        let [a, b, c, d] = problem.layouts();
        let algorithm = sys::cublasLtMatmulAlgo_t { data: *algorithm };
        let mut verdict = blank_suggestion();
        // SAFETY: all handles are live.
        let status = unsafe {
            let ask = self.library.cublasLtMatmulAlgoCheck;
            ask(
                self.context.handle,
                self.operation.handle,
                a,
                b,
                c,
                d,
                &raw const algorithm,
                &raw mut verdict,
            )
        };
        check(status).is_ok() && verdict.workspaceSize <= WORKSPACE_BYTES
    }

    pub(crate) fn multiply(
        &self,
        problem: &Problem,
        algorithm: &Algorithm,
        operands: Operands,
    ) -> Result<()> {
        let one = 1f32;
        let zero = 0f32;
        let algorithm = sys::cublasLtMatmulAlgo_t { data: *algorithm };
        // SAFETY: all handles are live, and the scalars and the algorithm are read before the call returns.
        check(unsafe {
            (self.library.cublasLtMatmul)(
                self.context.handle,
                self.operation.handle,
                (&raw const one).cast(),
                operands.weight.pointer(),
                problem.weight.handle,
                operands.inputs.pointer(),
                problem.inputs.handle,
                (&raw const zero).cast(),
                operands.outputs.pointer(),
                problem.outputs.handle,
                operands.outputs.pointer(),
                problem.outputs.handle,
                &raw const algorithm,
                self.workspace.address().pointer(),
                WORKSPACE_BYTES,
                self.gpu.stream.cast(),
            )
        })?;
        self.gpu.mark(|| problem.name.clone())
    }
}

fn blank_suggestion() -> Suggestion {
    // SAFETY: it holds only numbers, and a status whose zero is success.
    unsafe { std::mem::zeroed() }
}
