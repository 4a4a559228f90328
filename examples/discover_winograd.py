"""A convolution becomes Winograd's, by an identity that is generated for its window."""

from discoveries import arguments, discover, normal

options = arguments(__doc__, size=56)
images, filters = normal(4, 128, options.size, options.size), normal(128, 128, 3, 3)
discover(lambda x, w: x.conv2d(w, padding=1), [images, filters], options.budget)
