// A transform script for conv.mlir that leaves two choices open: the size of a tile of filters,
// and whether the loop over filters moves innermost.
//
//   tilestep tune examples/conv.mlir --script examples/choices.mlir -o tuned.transform.mlir
!op = !transform.any_op
!size = !transform.param<i64>
module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !op {transform.readonly}) {
    %conv = transform.structured.match ops{["linalg.conv_2d_nchw_fchw"]} in %root : (!op) -> !op
    %k = transform.tune.knob<"filters"> options = [4, 16] -> !size
    %tile, %loop = transform.structured.tile_using_for %conv tile_sizes [0, %k]
      : (!op, !size) -> (!op, !op)
    transform.tune.alternatives<"order"> {
      transform.yield
    }, {
      %generic = transform.structured.generalize %tile : (!op) -> !op
      %moved = transform.structured.interchange %generic
        iterator_interchange = [0, 2, 3, 4, 5, 6, 1] : (!op) -> !op
      transform.yield
    }
    transform.yield
  }
}
