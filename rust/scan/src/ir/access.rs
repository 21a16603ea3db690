//! Strided addressing: how the points of a loop nest map to the elements of a flat buffer.

use serde::Deserialize;
use smallvec::SmallVec;

/// A list with an item for each axis or operand. A short run would spend a third of its time allocating these.
pub type Few<T> = SmallVec<[T; 4]>;

/// The point `i` of a domain is element `offset + Σ strides[d] · i[d]`.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq, Hash)]
pub struct Access {
    pub offset: isize,
    pub strides: Vec<isize>,
}

/// An affine map from the points of one domain to the points of another: one [`Access`] for each coordinate.
pub struct IndexMap(Vec<Access>);

pub fn volume(domain: &[usize]) -> usize {
    domain.iter().product()
}

/// The lowest and the highest offset that `strides` reach over a non-empty domain.
pub fn reach(domain: &[usize], strides: &[isize]) -> (isize, isize) {
    domain.iter().zip(strides).fold((0, 0), |(low, high), (&extent, &stride)| {
        let last = stride * (extent as isize - 1);
        (low + last.min(0), high + last.max(0))
    })
}

pub fn dense_strides(shape: &[usize]) -> impl Iterator<Item = isize> {
    (0..shape.len()).map(|axis| if shape[axis] == 1 { 0 } else { volume(&shape[axis + 1..]) as isize })
}

impl Access {
    pub fn dense(shape: &[usize]) -> Self {
        Self { offset: 0, strides: dense_strides(shape).collect() }
    }

    pub fn broadcasts(&self, domain: &[usize]) -> bool {
        domain.iter().zip(&self.strides).any(|(&extent, &stride)| extent > 1 && stride == 0)
    }

    /// Which point of `source_domain` wrote, through `place`, the element that each point of `domain` reads here.
    /// There is no such affine map if this access runs across the end of an axis, as a flattening reshape does.
    pub fn trace(&self, domain: &[usize], source_domain: &[usize], place: &Self) -> Option<IndexMap> {
        let mut order: Vec<usize> = (0..source_domain.len()).collect();
        order.sort_by_key(|&axis| -place.strides[axis]);
        let point_of = |element: isize| {
            let mut rest = element - place.offset;
            let mut point = vec![0; order.len()];
            for &axis in &order {
                point[axis] = (place.strides[axis] > 0).then(|| rest / place.strides[axis])?;
                rest %= place.strides[axis];
            }
            (rest == 0).then_some(point)
        };
        let start = point_of(self.offset)?;
        let neighbours: Vec<Vec<isize>> =
            self.strides.iter().map(|stride| point_of(self.offset + stride)).collect::<Option<_>>()?;
        let coordinate = |axis: usize| {
            let strides: Vec<isize> = neighbours.iter().map(|point| point[axis] - start[axis]).collect();
            let (low, high) = reach(domain, &strides);
            let fits = start[axis] + low >= 0 && start[axis] + high < source_domain[axis] as isize;
            fits.then_some(Self { offset: start[axis], strides })
        };
        (0..order.len()).map(coordinate).collect::<Option<_>>().map(IndexMap)
    }

    /// This access as seen from the `rank`-dimensional domain that `map` starts from.
    pub fn after(&self, map: &IndexMap, rank: usize) -> Self {
        let mut composed = Self { offset: self.offset, strides: vec![0; rank] };
        for (stride, coordinate) in self.strides.iter().zip(&map.0) {
            composed.offset += stride * coordinate.offset;
            for (total, step) in composed.strides.iter_mut().zip(&coordinate.strides) {
                *total += stride * step;
            }
        }
        composed
    }
}

/// One loop of a nest, with a stride for each operand.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Axis {
    pub extent: usize,
    pub strides: Few<isize>,
}

/// The same points in the fewest loops, for work whose order is free.
pub fn coalesce(mut axes: Vec<Axis>) -> Vec<Axis> {
    axes.retain(|axis| axis.extent != 1);
    let continues = |outer: &Axis, inner: &Axis| {
        outer
            .strides
            .iter()
            .zip(&inner.strides)
            .all(|(&wide, &narrow)| wide == narrow * inner.extent as isize)
    };
    loop {
        let mut pairs = (0..axes.len()).flat_map(|outer| (0..axes.len()).map(move |inner| (outer, inner)));
        match pairs.find(|&(outer, inner)| outer != inner && continues(&axes[outer], &axes[inner])) {
            Some((outer, inner)) => {
                axes[inner].extent *= axes[outer].extent;
                axes.remove(outer);
            }
            None => return axes,
        }
    }
}

/// Calls `visit` with every operand's offset at each point of `axes`, last axis fastest. Stops at an error.
pub fn walk<E>(
    axes: &[Axis],
    offsets: &mut [isize],
    visit: &mut impl FnMut(&[isize]) -> Result<(), E>,
) -> Result<(), E> {
    let Some((axis, inner)) = axes.split_first() else { return visit(offsets) };
    for _ in 0..axis.extent {
        if inner.is_empty() {
            visit(offsets)?
        } else {
            walk(inner, offsets, visit)?
        }
        offsets.iter_mut().zip(&axis.strides).for_each(|(offset, stride)| *offset += stride);
    }
    offsets
        .iter_mut()
        .zip(&axis.strides)
        .for_each(|(offset, stride)| *offset -= stride * axis.extent as isize);
    Ok(())
}

/// Every operand's offset at each point of `axes`.
pub fn points(axes: &[Axis], operands: usize) -> Vec<Vec<isize>> {
    let mut found = Vec::new();
    let Ok(()) = walk::<std::convert::Infallible>(axes, &mut vec![0; operands], &mut |offsets| {
        found.push(offsets.to_vec());
        Ok(())
    });
    found
}
