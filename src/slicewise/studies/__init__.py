"""Many runs that answer one question: sweeps and scaling studies."""
