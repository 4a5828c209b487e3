"""What every operator needs: argument checks, arithmetic, and behaviour under transformations."""
