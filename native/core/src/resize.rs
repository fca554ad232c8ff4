//! Resizes part of an RGB image into the three planes of a tensor.

use fast_image_resize::images::{TypedCroppedImage, TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x4;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};

/// Rows of `width` pixels, each of three colours and a spare byte, which suits vector code.
pub struct Rgbx<'a> {
    pub bytes: &'a [u8],
    pub width: usize,
}

/// Top, left, height and width.
pub type Rectangle<T> = [T; 4];

/// Resizes `region` of `crop` to fill `planes`, whose rows have `width` values.
///
/// The filter is bilinear with antialiasing. It reaches past the region, but never past the crop.
/// `None` if a rectangle is empty or lies outside the one around it.
pub fn into_planes(
    image: &Rgbx,
    crop: Rectangle<u32>,
    region: Rectangle<f64>,
    mirrored: bool,
    planes: &mut [u8],
    width: usize,
) -> Option<()> {
    let (columns, rows) = sides(image.bytes.len(), image.width, 4)?;
    let whole = TypedImageRef::<U8x4>::from_buffer(columns, rows, image.bytes).ok()?;
    let cropped = TypedCroppedImage::from_ref(&whole, crop[1], crop[0], crop[3], crop[2]).ok()?;
    if !(region[0] >= 0.0 && region[1] >= 0.0 && region[2] > 0.0 && region[3] > 0.0) {
        return None;
    }
    let options = ResizeOptions::new()
        .use_alpha(false)
        .resize_alg(ResizeAlg::Convolution(FilterType::Bilinear))
        .crop(region[1], region[0], region[3], region[2]);
    let (columns, rows) = sides(planes.len(), width, 3)?;
    let mut resized = TypedImage::<U8x4>::new(columns, rows);
    (Resizer::new().resize_typed(&cropped, &mut resized, &options)).ok()?;
    separate(resized.pixels(), mirrored, planes, width);
    Some(())
}

fn sides(bytes: usize, width: usize, pixel_bytes: usize) -> Option<(u32, u32)> {
    let row = width.checked_mul(pixel_bytes)?;
    let height = bytes.checked_div(row).filter(|&height| height > 0)?;
    (height * row == bytes).then_some((width.try_into().ok()?, height.try_into().ok()?))
}

fn separate(pixels: &[U8x4], mirrored: bool, planes: &mut [u8], width: usize) {
    let (red, rest) = planes.split_at_mut(pixels.len());
    let (green, blue) = rest.split_at_mut(pixels.len());
    for (((pixel, red), green), blue) in pixels.iter().zip(red).zip(green).zip(blue) {
        let bits = u32::from_le_bytes(pixel.0);
        [*red, *green, *blue] = [bits as u8, (bits >> 8) as u8, (bits >> 16) as u8];
    }
    if mirrored {
        planes.chunks_exact_mut(width).for_each(<[u8]>::reverse);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IMAGE: Rgbx = Rgbx {
        bytes: &[
            1, 2, 3, 0, 10, 20, 30, 0, 30, 40, 50, 9, 4, 5, 6, 0, 50, 60, 70, 255, 70, 80, 90, 0,
        ],
        width: 3,
    };

    fn resized(crop: [u32; 4], region: [f64; 4], mirrored: bool, side: usize) -> Option<Vec<u8>> {
        let mut planes = vec![0; 3 * side * side];
        into_planes(&IMAGE, crop, region, mirrored, &mut planes, side).map(|()| planes)
    }

    #[test]
    fn a_crop_of_the_same_size_is_copied() {
        let planes = resized([0, 1, 2, 2], [0.0, 0.0, 2.0, 2.0], true, 2);
        let expected = [30, 10, 70, 50, 40, 20, 80, 60, 50, 30, 90, 70];
        assert_eq!(planes.unwrap(), expected);
    }

    #[test]
    fn the_filter_stays_inside_the_crop() {
        let planes = resized([0, 1, 2, 2], [0.0, 0.0, 2.0, 2.0], false, 1);
        assert_eq!(planes.unwrap(), [40, 50, 60]);
    }

    #[test]
    fn a_rectangle_that_is_empty_or_outside_is_refused() {
        assert_eq!(resized([0, 2, 2, 2], [0.0, 0.0, 2.0, 2.0], false, 1), None);
        for left in [-1.0, 0.5, f64::NAN] {
            assert_eq!(resized([0, 1, 2, 2], [0.0, left, 2.0, 2.0], false, 1), None);
        }
        assert_eq!(resized([0, 1, 2, 2], [0.0, 0.0, 0.0, 2.0], false, 1), None);
        assert_eq!(resized([0, 1, 2, 2], [0.0, 0.0, 2.0, 2.0], false, 0), None);
    }
}
