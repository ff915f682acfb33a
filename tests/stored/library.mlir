func.func @main(%x: tensor<?x18x18x16xf32>, %w: tensor<1x1x16x32xf32>, %init: tensor<?x18x18x32xf32>) -> tensor<?x18x18x32xf32> {
  %y = linalg.conv_2d_nhwc_hwcf ins(%x, %w : tensor<?x18x18x16xf32>, tensor<1x1x16x32xf32>) outs(%init : tensor<?x18x18x32xf32>) -> tensor<?x18x18x32xf32>
  return %y : tensor<?x18x18x32xf32>
}
