//! A linear layer whose weight is a list of square tiles: its product and both gradients.
//!
//! The weight is `[tiles, block, block]`, output by input, and a [`Layout`] says where each tile lies. Tiles on the
//! far edges may be short: their padding is never read, and its gradient is zero. No kernel copies the weight.
//!
//! ```
//! use blocksparse_linear::{Layout, forward};
//! use blocksparse_simd::{Matrix, ScopedThreads};
//!
//! // One tile, from inputs 2 and 3 to outputs 0 and 1, of a layer with 3 outputs and 4 inputs.
//! let layout = Layout::new(&[[0, 1]], 2, [3, 4])?;
//! let x = Matrix::row_major(&[0.0, 0.0, 1.0, 10.0], [1, 4]);
//! let mut y = [0.0f32; 3];
//! forward(&layout, x, &[1.0, 2.0, 3.0, 4.0], None, &mut y, &ScopedThreads(1));
//! assert_eq!(y, [21.0, 43.0, 0.0]);
//! # Ok::<(), blocksparse_linear::LayoutError>(())
//! ```

mod cache;
mod few_rows;
mod layout;
mod panel;
mod product;
mod weight_grad;
mod work;

use blocksparse_simd::{Executor, Matrix, Real};

pub use cache::LayoutCache;
pub use layout::{Layout, LayoutError};
use product::Product;
pub use weight_grad::grad_weight;

/// `y = x · Wᵀ + bias`, with `y` row-major. Panics unless the sizes agree with the layout.
pub fn forward<T: Real>(
    layout: &Layout,
    x: Matrix<'_, T>,
    weight: &[T],
    bias: Option<&[T]>,
    y: &mut [T],
    executor: &dyn Executor,
) {
    layout.check_weight(weight);
    Product { side: layout.by_output(), weight }.run(x, bias, y, executor);
}

/// `grad_x = grad · W`, with `grad_x` row-major. Panics unless the sizes agree with the layout.
pub fn grad_input<T: Real>(
    layout: &Layout,
    grad: Matrix<'_, T>,
    weight: &[T],
    grad_x: &mut [T],
    executor: &dyn Executor,
) {
    layout.check_weight(weight);
    Product { side: layout.by_input(), weight }.run(grad, None, grad_x, executor);
}
