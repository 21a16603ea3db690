ScanError = explain = scan = None
