"""The kinds of work that most models consist of, as patterns for the names in a profile."""

ELEMENTWISE = (
    "add|sub|rsub|mul|div|neg|abs|pow|square|sqrt|rsqrt|reciprocal|exp|log|log1p|sin|cos|tanh|sigmoid|erf|addcmul|lerp"
    "|relu|leaky_relu|threshold|gelu|silu|elu|softplus|clamp|clamp_min|clamp_max|maximum|minimum|where|masked_fill"
    "|eq|ne|lt|le|gt|ge|dropout|native_dropout|fill|zero|cat|stack"
)
REDUCTIONS = "sum|mean|var|std|max|min|amax|amin|argmax|argmin|any|all|cumsum|logsumexp|linalg_vector_norm"

# An op goes to the first group that names it or an op around it. So the product inside `cdist` counts as a search.
# Most patterns start with `aten::`, since a compiled kernel's name lists all the ops that it has fused.
DEFAULT_GROUPS = {
    "data loading": r"^enumerate\(DataLoader\)",
    "optimizer": r"^Optimizer\.",
    "search": r"^aten::(_?cdist|topk|kthvalue|sort|searchsorted)|::(ball_query|ball_pairs|neighbor_list|radius|knn)",
    "norms": r"^aten::\w*(layer|batch|group|instance|rms)_norm|^\w*Norm\w*$",
    "gathers and scatters": r"^aten::(_?index|gather|take|embedding|scatter|masked_select|segment_reduce)",
    "matrix products": r"^aten::(\w*mm_?|\w*mv|dot|linear|matmul|einsum)$|^aten::\w*(convolution|attention)",
    "compiled code": r"CompiledFxGraph|^CompiledFunction|^Torch-Compiled|^triton_",
    "Warp kernels": r"^warp::",
    "sums, pooling and softmax": rf"^aten::({REDUCTIONS})$|^aten::\w*(softmax|pool|loss)",
    "elementwise": rf"^aten::({ELEMENTWISE})(_|_backward)?$",
}
