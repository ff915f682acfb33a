"""A program of its own: a serialised ONNX model on standard input, linalg on standard output."""

import sys

_PIPELINE = (
    "builtin.module(torch-onnx-to-torch-backend-pipeline,"
    "torch-backend-to-linalg-on-tensors-backend-pipeline,symbol-dce)"
)


def main() -> None:
    import onnx
    from iree.compiler import ir, passmanager
    from iree.compiler.extras import onnx_importer

    class Importer(onnx_importer.NodeImporter):  # type: ignore[misc]
        def import_node(self, node: onnx.NodeProto) -> None:
            try:
                super().import_node(node)
            except Exception as error:
                sys.exit(f'"{node.name}": {error}')

    model = onnx.load_model_from_string(sys.stdin.buffer.read())
    model.graph.name = "main"
    with ir.Context() as context:
        info = onnx_importer.ModelInfo(model)
        module = info.create_module(context=context).operation
        Importer.define_function(info.main_graph, module).import_all()
        passmanager.PassManager.parse(_PIPELINE).run(module)
        # Text, since an older MLIR cannot read a newer one's bytecode; locations name the nodes.
        sys.stdout.buffer.write(
            module.get_asm(enable_debug_info=True, use_local_scope=False).encode()
        )


if __name__ == "__main__":
    main()
