Mask = combine = m = param_groups = partition = None
