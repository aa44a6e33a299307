"""Methods that treat a leaf as a matrix: SOAP, Shampoo and Muon."""
