"""What all Pallas kernels share. Importing this package loads no Pallas; its modules do."""
