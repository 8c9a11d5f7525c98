"""For type checkers, the names that `numpy_names.py` gives the package. A test compares the two."""

from typing import Any, cast

_ANY = cast(Any, None)
e = pi = inf = nan = 0.0
newaxis = None
abs = absolute = acos = acosh = add = all = allclose = amax = amin = angle = any = append = apply_along_axis = _ANY
arange = arccos = arccosh = arcsin = arcsinh = arctan = arctan2 = arctanh = argmax = argmin = argpartition = _ANY
argwhere = around = array = array_equal = array_equiv = array_split = asanyarray = ascontiguousarray = _ANY
asfortranarray = asin = asinh = astype = atan = atan2 = atanh = atleast_1d = atleast_2d = atleast_3d = average = _ANY
bartlett = bfloat16 = bincount = bitwise_and = bitwise_count = bitwise_invert = bitwise_left_shift = _ANY
bitwise_not = bitwise_or = bitwise_right_shift = bitwise_xor = blackman = block = bool = broadcast_shapes = _ANY
broadcast_to = cbrt = ceil = choose = column_stack = common_type = complex128 = complex64 = compress = concat = _ANY
concatenate = conj = conjugate = convolve = copy = copysign = copyto = corrcoef = correlate = cos = cosh = _ANY
count_nonzero = cov = cross = cumprod = cumsum = cumulative_prod = cumulative_sum = deg2rad = degrees = delete = _ANY
diag = diag_indices = diag_indices_from = diagflat = diagonal = diff = digitize = divide = divmod = dot = _ANY
dsplit = dstack = ediff1d = einsum = equal = erf = exp = exp2 = expm1 = extract = eye = fabs = fill_diagonal = _ANY
fix = flatnonzero = flip = fliplr = flipud = float16 = float32 = float64 = float_power = floor = floor_divide = _ANY
fmax = fmin = fmod = frexp = fromfunction = full = full_like = gcd = geomspace = gradient = greater = _ANY
greater_equal = hamming = hanning = heaviside = histogram = histogram2d = histogram_bin_edges = hsplit = _ANY
hstack = hypot = identity = imag = indices = inner = insert = int16 = int32 = int64 = int8 = interp = _ANY
intersect1d = invert = isclose = iscomplex = iscomplexobj = isfinite = isin = isinf = isnan = isneginf = _ANY
isposinf = isreal = isrealobj = isscalar = ix_ = kaiser = kron = lcm = ldexp = left_shift = less = less_equal = _ANY
lexsort = linspace = log = log10 = log1p = log2 = logaddexp = logaddexp2 = logical_and = logical_not = _ANY
logical_or = logical_xor = logspace = matmul = matrix_transpose = matvec = max = maximum = mean = median = min = _ANY
minimum = mod = modf = moveaxis = multiply = nan_to_num = nanargmax = nanargmin = nancumprod = nancumsum = _ANY
nanmax = nanmean = nanmedian = nanmin = nanpercentile = nanprod = nanquantile = nanstd = nansum = nanvar = _ANY
ndim = negative = nextafter = nonzero = not_equal = ones = ones_like = outer = pad = partition = percentile = _ANY
permute_dims = piecewise = place = polyval = positive = pow = power = prod = ptp = put = put_along_axis = _ANY
putmask = quantile = rad2deg = radians = ravel = ravel_multi_index = real = reciprocal = remainder = repeat = _ANY
reshape = resize = right_shift = rint = roll = rollaxis = rot90 = round = searchsorted = select = setdiff1d = _ANY
setxor1d = shape = sign = signbit = sin = sinc = sinh = size = sort_complex = spacing = split = sqrt = square = _ANY
squeeze = stack = std = subtract = sum = swapaxes = take = take_along_axis = tan = tanh = tensordot = tile = _ANY
trace = transpose = trapezoid = tri = tril = tril_indices = tril_indices_from = trim_zeros = triu = _ANY
triu_indices = triu_indices_from = true_divide = trunc = uint16 = uint32 = uint64 = uint8 = union1d = unique = _ANY
unique_all = unique_counts = unique_inverse = unique_values = unravel_index = unstack = unwrap = vander = var = _ANY
vdot = vecdot = vecmat = vsplit = vstack = where = zeros = zeros_like = _ANY
